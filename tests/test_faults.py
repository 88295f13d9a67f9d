"""Promise 7: one bad thing stays one bad thing. And the service's passing faults, which nobody should notice."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from errno import EAGAIN, EHOSTUNREACH, EIO, ETIMEDOUT

import pytest

from harness import MIB, append, eventually, fails_with, noise, rename_no_replace, seeded, sh, tree

TIMED_OUT = {"error": {"status": 500, "code": "OperationTimedOut", "applied": True}}


def test_a_flaky_service_changes_no_byte(server, host, store, mode):
    sizes = {f"in/d{n % 3}/f{n}": random.Random(n).choice([0, 10, 70_000, 70_000, 9 * MIB]) for n in range(18)}
    server.seed(store, sizes)
    mount = host.mount(store, *mode)
    server.model(busy=0.04, cut=0.04, reset=0.02, lost_reply=0.02, empty_page=0.2, pending_copy=1, page_size=4)
    sh("cp -r in copy; mv copy out; rm -r in", mount.path)
    assert mount.settle().files() == {"out" + name[2:]: seeded(name, 0, size) for name, size in sizes.items()}


@pytest.mark.parametrize("fault", ["lost_reply", TIMED_OUT], ids=["lost_reply", "timed_out"])
@pytest.mark.parametrize("skip", [0, 1])
def test_a_change_does_not_fail_on_its_own_success(server, host, store, mode, fault, skip):
    """The first or the second writing request of each step takes effect and then seems to fail."""
    store.put("log", b"1", blob_type="AppendBlob")
    mount = host.mount(store, *mode)
    for step in (
        lambda: (mount / "d").mkdir(),
        lambda: (mount / "d/a").write_bytes(b"a"),
        lambda: append(mount / "d/a", b"b"),
        lambda: append(mount / "log", b"2"),
        lambda: (mount / "d/a").chmod(0o700),
        lambda: os.link(mount / "d/a", mount / "d/b"),
        lambda: rename_no_replace(mount / "d/b", mount / "d/c"),
        lambda: (mount / "d/c").rename(mount / "d/a"),
        lambda: (mount / "d").rename(mount / "e"),
        lambda: (mount / "e/a").rename(mount / "a"),
        lambda: (mount / "e/gone").touch(),
        lambda: (mount / "e/gone").unlink(),
        lambda: (mount / "e").rmdir(),
    ):
        server.fail(fault, writes=True, skip=skip)
        step()
        host.run("sync")
        server.heal()
    assert store.names() == ["a", "log"]
    assert store.files() == tree(mount.path) == {"a": b"ab", "log": b"12"}


@pytest.mark.parametrize("fault", ["drop_blocks", "lost_reply"])
def test_a_block_commit_survives(server, mount, fault):
    server.fail(fault, operation="PutBlockList")
    (mount / "f").write_bytes(noise(40 * MIB))
    assert mount.settle().get("f") == noise(40 * MIB)
    assert server.faults_left() == 0


@pytest.mark.parametrize("store", ["container", "flat", "lake"], indirect=True)
def test_someones_abandoned_blocks_do_not_stop_an_upload(host, store, mode):
    store.put("old", b"old")
    for name in ("new", "old"):
        store.blob(name).stage_block("odd", b"abandoned")
    mount = host.mount(store, *mode)
    (mount / "new").write_bytes(noise(20 * MIB))
    append(mount / "old", noise(20 * MIB))
    assert mount.settle().files() == {"new": noise(20 * MIB), "old": b"old" + noise(20 * MIB)}


def test_blocks_that_finish_out_of_order_are_stored_in_order(server, new_host, flat, mode):
    mount = new_host().configure(memory="48MiB", cache_size="8MiB").start().mount(flat, *mode)
    server.model(write_ms=20, slow=0.4)
    (mount / "f").write_bytes(noise(72 * MIB))
    assert mount.settle().get("f") == noise(72 * MIB)


def test_a_listing_is_whole_across_empty_and_tiny_pages(server, host, store):
    store.put("d/a", b"", metadata={"hdi_isfolder": "true"})
    files = dict.fromkeys(["a-1", "a.2", "a/f", "a/g", "a0", "b/c/d", "z"], b"1")
    store.put_all({f"d/{name}": data for name, data in files.items()})
    mount = host.mount(store)
    server.model(page_size=1, empty_page=0.4)
    assert sorted(os.listdir(mount / "d")) == ["a", "a-1", "a.2", "a0", "b", "z"]
    assert tree(mount / "d") == files


def test_a_read_that_is_cut_resumes(server, host, flat):
    server.seed(flat, {"f": 12 * MIB})
    mount = host.mount(flat)
    server.fail("cut", operation="GetBlob", times=3)
    assert (mount / "f").read_bytes() == seeded("f", 0, 12 * MIB)
    assert server.faults_left() == 0


@pytest.mark.parametrize(
    "program",
    [
        ["cat", "stuck"],
        ["dd", "if=stuck", "iflag=direct", "bs=4096"],
        ["ls", "stuck-d/e"],
        [sys.executable, "-c", "open('stuck').read()"],
    ],
)
def test_ctrl_c_interrupts_a_waiting_read(server, host, flat, program):
    flat.put_all({"stuck": b"1", "stuck-d/e/f": b"1"})
    mount = host.mount(flat, "--freshness", "1h")
    (mount / "stuck").stat(), (mount / "stuck-d").stat()
    server.fail("stall", path="stuck", times=1000)
    with subprocess.Popen(program, cwd=mount.path) as reader:
        try:
            assert eventually(lambda: server.faults_left() < 1000)
            reader.send_signal(signal.SIGINT)
            assert reader.wait(5) == -signal.SIGINT
        finally:
            server.heal()
    assert (mount / "stuck").read_bytes() == b"1"


@pytest.mark.parametrize("stuck", ["read", "write"])
def test_a_stuck_file_holds_up_no_other(server, host, store, mode, stuck):
    store.put_all({"d/stuck": b"1", "d/other": b"2"})
    mount = host.mount(store, *mode)
    (mount / "d/stuck").stat()
    server.fail("stall", operation="GetBlob" if stuck == "read" else "PutBlob", path="stuck", times=1000)

    def use_the_rest():
        assert (mount / "d/other").read_bytes() == b"2"
        with open(mount / "d/new", "wb", buffering=0) as file:
            file.write(b"3")
            os.fsync(file.fileno())
        return sorted(os.listdir(mount / "d"))

    with ThreadPoolExecutor() as pool:
        path = mount / "d/stuck"
        waiting = pool.submit(path.read_bytes) if stuck == "read" else pool.submit(path.write_bytes, b"1")
        try:
            assert eventually(lambda: server.faults_left() < 1000)
            assert pool.submit(use_the_rest).result(10) == ["new", "other", "stuck"]
        finally:
            server.heal()
        waiting.result()


def test_a_deleted_container_is_not_an_empty_one(host, flat):
    flat.put("f", b"1")
    mount = host.mount(flat, "--freshness", "0s")
    flat.sdk.delete_container()
    for action in (lambda: os.listdir(mount.path), lambda: (mount / "g").write_bytes(b"1")):
        with pytest.raises(OSError):
            action()
    assert "ContainerNotFound" in host.log() or "does not exist" in host.log()


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("fault", ["busy", "reset", "stall"])
def test_a_dead_account_fails_in_bounded_time_and_heals(server, host, flat, container, fault):
    flat.put("f", b"1")
    dead, alive = host.mount(flat, "--freshness", "0s"), host.mount(container, name="alive")
    server.model(**{fault: 1})
    with ThreadPoolExecutor() as pool:
        reading = pool.submit((dead / "f").read_bytes)
        (alive / "f").write_bytes(b"2")
        assert container.get("f") == b"2"
        with fails_with(EIO, ETIMEDOUT, EAGAIN, EHOSTUNREACH):
            reading.result()
    server.heal()
    assert (dead / "f").read_bytes() == b"1"
