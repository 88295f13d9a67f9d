"""Large things on a small daemon: 64 MiB of memory, 64 MiB of cache and 1,024 descriptors. And each limit's edge."""

import os
import resource
import time
from errno import EFBIG, ENAMETOOLONG

import pytest

from harness import GIB, KIB, MIB, doomed, fails_with, patch, seeded
from harness.azurite import run_azurite
from test_limits import disk_use

BUDGET = 64 * MIB
LARGEST_FILE = (4 * 12_000 + 16 * 16_000 + 64 * 20_000) * MIB


def slow(test):
    return pytest.mark.long(pytest.mark.timeout(3600)(test))


@pytest.fixture
def scaled(pytestconfig):
    return lambda full: int(full * pytestconfig.getoption("--scale"))


@pytest.fixture
def small(new_host):
    """Starts a small host, and checks afterwards that it kept to its budgets."""
    started = []

    def start(journal=None):
        host = new_host().configure(memory=f"{BUDGET}B", cache_size=f"{BUDGET}B")
        if journal:
            host.small_disk(journal, "journal")
        resource.prlimit(host.start().process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        started.append((host, host.peak_memory(), time.monotonic()))
        return host

    yield start
    for host, idle, began in started:
        print(f"{time.monotonic() - began:.0f} s, peak {host.peak_memory() // MIB} MiB, idle {idle // MIB} MiB")
        assert disk_use(host.home / "cache") <= BUDGET + MIB
        assert host.peak_memory() - idle < BUDGET


@pytest.fixture
def roomy(scratch):
    """A container that is kept on disk rather than in memory."""
    with run_azurite(scratch, on_disk=True) as account:
        yield account.new_container()


@slow
@pytest.mark.parametrize("per_folder", [1000, 1_000_000], ids=["tree", "one-folder"])
def test_a_million_files(server, small, flat, scaled, per_folder):
    names = [f"d{n // per_folder}/part-{n:07}.parquet" for n in range(scaled(1_000_000))]
    for at in range(0, len(names), 100_000):
        server.seed(flat, dict.fromkeys(names[at : at + 100_000], 1000))
    mount = small().mount(flat)
    found = [
        (f"{folder.name}/{it.name}", it.stat().st_size) for folder in mount.path.iterdir() for it in os.scandir(folder)
    ]
    assert sorted(found) == sorted((name, 1000) for name in names)
    assert all((mount / name).read_bytes() == seeded(name, 0, 1000) for name in names[::997])


@slow
@pytest.mark.root
def test_a_file_of_20_gib(server, small, flat, roomy, scaled):
    """It is read from the test server, and written through a small journal to Azurite."""
    size, host = scaled(20 * GIB) // MIB * MIB, small(journal="512m")
    server.seed(flat, {"f": size})
    with open(host.mount(flat) / "f", "rb") as source, open(host.mount(roomy, name="out") / "f", "wb") as copy:
        for at in range(0, size, MIB):
            data = source.read(MIB)
            assert data == seeded("f", at, MIB), at
            copy.write(data)
    assert roomy.sizes() == {"f": size}
    assert all(roomy.get("f", at, 64) == seeded("f", at, 64) for at in range(0, size - 64, size // 500 + 1))


@slow
@pytest.mark.parametrize("how", ["rb", "wb"])
def test_ten_thousand_open_files(server, small, flat, mode, scaled, how):
    names = [f"f{n}" for n in range(scaled(10_000))]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server.seed(flat, dict.fromkeys(names if how == "rb" else [], 2 * KIB))
    mount, files = small().mount(flat, *mode), {}
    try:
        for name in names:
            files[name] = open(mount / name, how, buffering=0)  # noqa: SIM115
        for at in (0, KIB):
            for name, file in files.items():
                data = seeded(name, at, KIB)
                assert file.read(KIB) == data if how == "rb" else file.write(data) == KIB
        assert mount.host.json("status")["mounts"][0]["open_files"] == len(names)
    finally:
        for file in files.values():
            file.close()
    assert mount.settle().sizes() == dict.fromkeys(names, 2 * KIB)
    assert all(flat.get(name) == seeded(name, 0, 2 * KIB) for name in names[::20])


@slow
def test_sixty_thousand_fsyncs_of_one_file(small, flat, scaled):
    """More than a blob may have blocks."""
    count = scaled(60_000)
    with open(small().mount(flat) / "log", "wb", buffering=0) as log:
        for n in range(count):
            log.write(seeded("log", 100 * n, 100))
            os.fsync(log.fileno())
    assert flat.get("log") == seeded("log", 0, 100 * count)


def test_the_deepest_name_works_and_one_deeper_is_refused(small, store):
    levels, mount = 61 if store.account.hierarchical else 254, small().mount(store)
    name = "d/" * (levels - 1) + "f" * 255
    store.put(name, b"old")
    assert (mount / name).read_bytes() == b"old"
    (mount / name).write_bytes(b"new")
    (mount / name).with_name("d").mkdir()
    with fails_with(ENAMETOOLONG):
        (mount / ("d/" * levels + "f")).touch()
    assert store.files() == {name: b"new"}


def test_a_name_too_long_for_a_copy_on_the_server_is_still_renamed_and_patched(server, small, flat):
    """Azure takes 2 KiB as the address of a copy's source, and each of these characters is nine bytes of it."""
    folder, data = "/".join(["語" * 85] * 3), seeded("f", 0, 9 * MIB)
    flat.put(f"{folder}/f", data)
    mount = small().mount(flat)
    with server.traffic() as traffic:
        patch(mount / folder / "f", 5 * MIB, b"patch")
        (mount / folder / "f").rename(mount / folder / "g")
    assert flat.files() == {f"{folder}/g": data[: 5 * MIB] + b"patch" + data[5 * MIB + 5 :]}
    assert not any("Copy" in kind or "Url" in kind for kind in traffic.requests), traffic.requests


def test_a_file_cannot_grow_past_the_largest_size(small, flat):
    mount = small().mount(flat)
    with doomed(mount / "f", os.O_WRONLY | os.O_CREAT) as descriptor:
        os.ftruncate(descriptor, LARGEST_FILE)
        with fails_with(EFBIG):
            os.ftruncate(descriptor, LARGEST_FILE + 1)
        os.ftruncate(descriptor, 0)
        with fails_with(EFBIG):
            os.pwrite(descriptor, b"x", LARGEST_FILE)


def test_the_commands_limits_hold_at_their_edges(new_host):
    host = new_host()
    host.run("secrets", "create-scope", "s" * 128)
    assert "128" in host.run("secrets", "create-scope", "s" * 129, status=1).stderr
    host.run("secrets", "put-secret", "s" * 128, "k", stdin="v" * 128 * KIB)
    assert "128 KiB" in host.run("secrets", "put-secret", "s" * 128, "k", stdin="v" * (128 * KIB + 1), status=1).stderr
    entries = [f'[[mount]]\npath = "/mnt/m{n}"\nsource = "file:///f{n}"\n' for n in range(1001)]
    for fits, too_much, message in [
        ("".join(entries[:1000]), "".join(entries), "at most 1000 entries"),
        ('[settings]\nmemory = "32MiB"', '[settings]\nmemory = "31MiB"', "at least"),
        ("version = 1 #".ljust(4 * MIB), "version = 1 #".ljust(4 * MIB + 1), "larger than the limit"),
    ]:
        (host.home / "mounts.toml").write_text(fits)
        host.run("mounts")
        (host.home / "mounts.toml").write_text(too_much)
        assert message in host.run("mounts", status=1).stderr
