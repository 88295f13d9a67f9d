"""The disk cache, judged by the bytes that the service sends."""

import os
import random

import pytest

from harness import KIB, MIB, noise, seeded, sh, tree

SIZES = {"big": 24 * MIB, "odd": MIB + 1} | {f"d/f{n}": 20 * KIB + n for n in range(20)}
FILES = {name: seeded(name, 0, size) for name, size in SIZES.items()}
LISTINGS = 100 * KIB


def downloaded(server, action):
    with server.traffic() as traffic:
        action()
    return traffic.bytes_down


@pytest.fixture
def read_all(server):
    """Reads and checks every file, and returns the bytes that this took from the service."""

    def read_all(mount):
        with server.traffic() as traffic:
            assert tree(mount.path) == FILES
        return traffic.bytes_down

    return read_all


@pytest.fixture
def warm(server, host, flat):
    server.seed(flat, SIZES)
    mount = host.mount(flat)
    host.run("cache", "warm", "/mnt/data")
    return mount


def cache_files(host):
    return [path for path in (host.home / "cache").rglob("*") if path.is_file()]


def test_what_was_read_is_kept_across_a_restart(server, host, store, read_all):
    server.seed(store, SIZES)
    mount = host.mount(store)
    read_all(mount)
    host.restart()
    assert read_all(mount) < LISTINGS


def test_what_was_just_written_is_in_the_cache(mount, read_all):
    (mount / "d").mkdir()
    for name, data in FILES.items():
        (mount / name).write_bytes(data)
    mount.host.restart()
    assert read_all(mount) < LISTINGS


def test_mounts_share_the_cache(warm, read_all):
    assert read_all(warm.host.mount(warm.container, name="second")) < LISTINGS


def test_the_cache_outlives_a_rotated_secret(server, warm, read_all):
    account = warm.container.account
    server.set_keys(account, "cm90YXRlZA==")
    warm.host.secret("test", account.name, "cm90YXRlZA==")
    warm.host.run("refresh-mounts")
    assert read_all(warm) < LISTINGS


def test_warm_and_evict(server, warm, read_all):
    warm.host.restart()
    assert read_all(warm) < LISTINGS
    warm.host.run("cache", "evict", "/mnt/data/big")
    warm.host.restart()
    assert downloaded(server, (warm / "big").read_bytes) >= SIZES["big"]
    assert read_all(warm) < LISTINGS


def test_a_new_version_of_the_same_size_is_not_served_from_the_cache(warm):
    warm.host.stop()
    warm.container.put("odd", noise(SIZES["odd"]))
    warm.host.start()
    assert (warm / "odd").read_bytes() == noise(SIZES["odd"])


@pytest.mark.parametrize("damage", ["flipped", "cut_short", "emptied", "zeroed", "swapped", "removed_while_running"])
def test_a_damaged_cache_file_is_never_served(warm, read_all, damage):
    warm.host.restart() if damage == "removed_while_running" else warm.host.stop()
    paths, rng = sorted(cache_files(warm.host), key=os.path.getsize), random.Random(1)
    contents = [bytearray(path.read_bytes()) for path in paths]
    assert sum(map(len, contents)) >= sum(SIZES.values())
    for index, (path, data) in enumerate(zip(paths, contents, strict=True)):
        if damage == "flipped" and data:
            data[rng.randrange(len(data))] ^= 1
        half = len(data) // 2
        damaged = {"cut_short": data[:half], "emptied": b"", "zeroed": data[:half] + bytes(len(data) - half)}
        path.write_bytes((damaged | {"swapped": contents[index - 1]}).get(damage, data))
        if damage == "removed_while_running":
            path.unlink()
    if damage != "removed_while_running":
        warm.host.start()
    assert read_all(warm) > LISTINGS


@pytest.mark.root
@pytest.mark.parametrize(
    "trouble", ["cat /dev/zero > ballast || true", "mount -o remount,ro ."], ids=["full", "read_only"]
)
@pytest.mark.parametrize("when", ["before_start", "while_running"])
def test_reads_work_when_the_cache_disk_does_not(server, new_host, flat, read_all, trouble, when):
    server.seed(flat, SIZES)
    host = new_host()
    disk = host.small_disk("64m", "cache")
    if when == "before_start":
        sh(trouble, disk)
    mount = host.start().mount(flat)
    if when == "while_running":
        sh(trouble, disk)
    assert read_all(mount) >= sum(SIZES.values())


def test_one_huge_stream_does_not_flush_the_cache(server, new_host, flat, read_all):
    server.seed(flat, SIZES)
    other = server.account().new_container()
    server.seed(other, {"huge": 400 * MIB})
    host = new_host().configure(cache_size="100MiB").start()
    mount = host.mount(flat)
    read_all(mount)
    sh("cat huge > /dev/null", host.mount(other, name="other").path)
    host.restart()
    assert read_all(mount) < LISTINGS


def test_the_least_recently_used_goes_first(server, new_host, flat):
    server.seed(flat, {f"d{n}/f": MIB for n in range(40)})
    host = new_host().configure(cache_size="16MiB", speculation=False).start()
    mount = host.mount(flat)

    def cost(n):
        host.restart()
        return downloaded(server, (mount / f"d{n}/f").read_bytes) // MIB

    for n in range(40):
        (mount / f"d{n}/f").read_bytes()
    assert [cost(39), cost(38), cost(0)] == [0, 0, 1]
