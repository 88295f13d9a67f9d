"""Promises 1 and 2: closed means stored, and other clients see whole versions only."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from errno import EACCES, EFBIG, ESTALE

import pytest

from harness import MIB, doomed, eventually, fails_with, noise, seeded, sh

CREATE = os.O_RDWR | os.O_CREAT


@pytest.mark.parametrize("store", ["container", "flat", "lake"], indirect=True)
def test_close_stores_the_data(host, store):
    mount = host.mount(store)
    for size in (0, 1, 70_000, 20 * MIB + 1):
        (mount / "f").write_bytes(noise(size))
        assert store.get("f") == noise(size)


def test_fsync_stores_the_data(mount):
    with open(mount / "f", "wb", buffering=0) as file:
        os.fsync(file.fileno())
        assert mount.container.get("f") == b""
        for count in (1, 2, 3):
            file.write(b"line\n")
            os.fsync(file.fileno())
            assert mount.container.get("f") == b"line\n" * count


def test_mkdir_rename_and_unlink_are_stored_when_they_return(server, host, store):
    store.put("f", b"1")
    mount = host.mount(store)
    server.model(write_ms=100)
    (mount / "d").mkdir()
    assert store.names() == ["d", "f"]
    (mount / "f").rename(mount / "d/g")
    assert store.names() == ["d", "d/g"]
    (mount / "d/g").unlink()
    assert store.names() == ["d"]
    (mount / "d").rmdir()
    assert store.names() == []


def test_a_refusal_reaches_the_caller(server, host, store):
    store.put("old", b"1")
    mount = host.mount(store)
    server.model(deny_writes=True)
    changes = [
        lambda: (mount / "f").write_bytes(b"data"),
        lambda: (mount / "empty").write_bytes(b""),
        lambda: (mount / "big").write_bytes(noise(40 * MIB)),
        lambda: (mount / "old").write_bytes(b"2"),
        lambda: (mount / "d").mkdir(),
        lambda: (mount / "link").symlink_to("old"),
        lambda: (mount / "old").rename(mount / "new"),
        lambda: (mount / "old").unlink(),
    ]
    for change in changes:
        with fails_with(EACCES):
            change()
    assert store.files() == {"old": b"1"}
    assert eventually(lambda: os.listdir(mount.path) == ["old"]), os.listdir(mount.path)
    assert (mount / "old").read_bytes() == b"1"


def test_a_refusal_reaches_fsync(server, mount):
    with doomed(mount / "f", CREATE) as descriptor:
        os.write(descriptor, b"data")
        server.model(deny_writes=True)
        with fails_with(EACCES):
            os.fsync(descriptor)


def test_after_a_failed_write_close_fails_and_commits_nothing(host, flat, mode):
    flat.put("f", b"old")
    mount = host.mount(flat, *mode)
    descriptor = os.open(mount / "f", os.O_WRONLY | os.O_TRUNC)
    os.write(descriptor, b"new")
    with fails_with(EFBIG):
        os.pwrite(descriptor, b"beyond the largest blob", 2**60)
    with fails_with(EFBIG):
        os.close(descriptor)
    host.run("sync", status=None)
    assert flat.get("f") == b"old"


def test_an_attribute_change_follows_by_itself(mount):
    mount.container.put("f", b"1")
    assert eventually((mount / "f").exists)
    (mount / "f").chmod(0o700)
    assert eventually(lambda: "permissions" in mount.container.properties("f").metadata, 5)


def test_an_attribute_change_survives_a_crash(server, mount, elsewhere):
    (mount / "f").write_bytes(b"1")
    mount.settle()
    server.fail("stall", writes=True, times=100)
    (mount / "f").chmod(0o700)
    mount.host.kill()
    server.heal()
    mount.host.start().run("sync")
    assert (elsewhere(mount) / "f").stat().st_mode == 0o100700


def test_an_upload_in_progress_is_invisible(server, host, store, mode):
    store.put("old", b"old")
    mount = host.mount(store, *mode)
    with open(mount / "old", "wb", buffering=0) as old, open(mount / "new", "wb", buffering=0) as new:
        for file in (old, new):
            file.write(noise(40 * MIB))
        assert eventually(lambda: any(entry["operation"] == "PutBlock" for entry in server.log())), "nothing streams"
        assert store.files() == {"old": b"old"}
    assert mount.settle().sizes() == {"old": 40 * MIB, "new": 40 * MIB}


IN_A_CONTAINER = pytest.param(["unshare", "--mount", "--pid", "--fork"], marks=pytest.mark.root, id="in-a-container")


@pytest.mark.parametrize("place", [pytest.param([], id="here"), IN_A_CONTAINER])
def test_a_shell_redirection_publishes_no_empty_or_half_file(host, store, mode, place):
    store.put("f", b"old")
    mount = host.mount(store, *mode)
    script = "{ /bin/true; /bin/echo one; echo ready >&2; read; /bin/echo two; } > f"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*place, "bash", "-c", script], cwd=mount.path, **pipes) as shell:
        assert shell.stderr.readline() == b"ready\n"
        assert mount.settle().get("f") == b"old"
    assert mount.settle().get("f") == b"one\ntwo\n"


def test_only_the_last_close_stores_as_descriptor_numbers_are_used_again(host, flat):
    mount, rng = host.mount(flat), random.Random(1)
    for number in range(20):
        name = f"f{number}"
        writers = [os.open(mount / name, CREATE)]
        os.write(writers[0], b"data")
        others = []
        for _ in range(rng.randrange(14)):
            match rng.randrange(3):
                case 0:
                    writers.append(os.dup(writers[0]))
                case 1:
                    others.append(os.open(mount / name, os.O_RDONLY))
                case 2:
                    others.append(os.open(os.devnull, os.O_WRONLY))
        rng.shuffle(writers)
        for writer in writers:
            assert name not in flat.names()
            os.close(writer)
        assert flat.get(name) == b"data"
        for other in others:
            os.close(other)


def test_a_program_that_exits_without_closing_has_closed(mount):
    sh("exec 3> f; echo data >&3", mount.path)
    assert mount.settle().get("f") == b"data\n"


def test_a_crash_before_close_leaves_the_old_version(host, store, mode):
    store.put("f", b"old")
    mount = host.mount(store, *mode)
    with doomed(mount / "f", os.O_WRONLY | os.O_TRUNC) as old, doomed(mount / "new", CREATE) as new:
        os.write(old, noise(20 * MIB))
        os.write(new, b"half")
        host.kill()
    host.start().run("sync")
    assert store.files() == {"f": b"old"}
    assert (mount / "f").read_bytes() == b"old"


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_one_handle_reads_one_version(server, host, store, change):
    size = 512 * MIB
    server.seed(store, {"f": size, "other": size})
    mount = host.mount(store, "--freshness", "0s")
    with open(mount / "f", "rb", buffering=0) as file:
        assert file.read(100) == seeded("f", 0, 100)
        if change == "replaced":
            store.blob("f").start_copy_from_url(store.blob("other").url)
            with open(mount / "f", "rb", buffering=0) as newer:
                for at in (0, size - 100):
                    assert os.pread(newer.fileno(), 100, at) == seeded("other", at, 100)
        else:
            store.delete("f")
        with fails_with(ESTALE):
            os.pread(file.fileno(), 100, size - 100)
        try:
            assert os.pread(file.fileno(), 100, 0) == seeded("f", 0, 100)
        except OSError as error:
            assert error.errno == ESTALE


def test_readers_never_see_a_mix_while_another_host_rewrites(new_host, store, mode):
    size = 3 * MIB
    store.put("f", bytes(size))
    writer, reader = new_host().start().mount(store, *mode), new_host().start().mount(store, "--freshness", "0s")

    def rewrite():
        for version in range(1, 20):
            (writer / "f").write_bytes(bytes([version]) * size)
            time.sleep(0.02)

    with ThreadPoolExecutor() as pool:
        rewriting = pool.submit(rewrite)
        while not rewriting.done():
            try:
                data = (reader / "f").read_bytes()
                assert data == data[:1] * size
            except OSError as error:
                assert error.errno == ESTALE
        rewriting.result()
    writer.settle()
    assert (reader / "f").read_bytes() == bytes([19]) * size


def test_a_file_that_exec_closes_is_stored(mount):
    script = "import os; os.write(os.open('f', os.O_WRONLY | os.O_CREAT), b'data'); os.execv('/bin/true', ['true'])"
    subprocess.run([sys.executable, "-c", script], cwd=mount.path, check=True, timeout=30)
    assert mount.settle().get("f") == b"data"


def test_the_last_close_stores_a_file_whose_link_is_open(host, flat):
    mount = host.mount(flat)
    with open(mount / "a", "wb", buffering=0) as original:
        original.write(b"1")
        os.link(mount / "a", mount / "b")
        copy = os.open(mount / "b", os.O_WRONLY)
        original.write(b"2")
    try:
        assert flat.get("a") == b"12"
    finally:
        os.close(copy)
