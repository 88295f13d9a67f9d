"""Every way of writing a file, and what each may cost."""

import fcntl
import mmap
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from errno import EEXIST, ENOENT

import pytest

from harness import (
    GIB,
    KIB,
    MIB,
    append,
    copy_file_range,
    eventually,
    fails_with,
    noise,
    patch,
    rename_no_replace,
    seeded,
    sh,
    tree,
)

SIZE = 9 * MIB + 123
everywhere = pytest.mark.parametrize("store", ["container", "flat", "lake"], indirect=True)


def fallocate(path, *options):
    subprocess.run(["fallocate", *options, path], check=True)


def through_mmap(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        pages[5:10], pages[-3:] = b"start", b"end"
        pages.flush()


def shrink_and_grow(path):
    with open(path, "r+b") as file:
        file.truncate(100)
        file.truncate(5 * MIB)


EDITS = {
    "append": lambda path: append(path, b"more"),
    "patch_start": lambda path: patch(path, 0, b"start"),
    "patch_across_blocks": lambda path: patch(path, 4 * MIB - 2, b"middle"),
    "patch_over_the_end": lambda path: patch(path, SIZE - 2, b"longer"),
    "hole": lambda path: patch(path, SIZE + MIB, b"far"),
    "shrink": lambda path: os.truncate(path, 4 * MIB + 1),
    "empty": lambda path: os.truncate(path, 0),
    "grow": lambda path: os.truncate(path, SIZE + 5000),
    "shrink_and_grow": shrink_and_grow,
    "fallocate": lambda path: fallocate(path, "--length", str(SIZE + 999)),
    "fallocate_within": lambda path: fallocate(path, "--length", "10"),
    "keep_size": lambda path: fallocate(path, "--keep-size", "--length", str(2 * SIZE)),
    "punch_hole": lambda path: fallocate(path, "--punch-hole", "--offset", "1000", "--length", str(5 * MIB)),
    "mmap": through_mmap,
}


@pytest.mark.parametrize("block_size", [0, 4 * MIB], ids=["no_blocks", "blocks"])
def test_each_edit_of_a_stored_file_does_what_it_does_locally(server, host, store, mode, scratch, block_size):
    server.seed(store, dict.fromkeys(EDITS, SIZE), block_size)
    mount, local = host.mount(store, *mode), scratch / "local"
    for name, edit in EDITS.items():
        local.write_bytes(seeded(name, 0, SIZE))
        edit(local)
        edit(mount / name)
        assert (mount / name).read_bytes() == local.read_bytes(), name
        assert mount.settle().get(name) == local.read_bytes(), name


def test_edits_in_a_row_agree_with_azurite(host, container, mode, scratch):
    local = scratch / "local"
    local.write_bytes(noise(SIZE))
    container.put("f", noise(SIZE))
    mount = host.mount(container, *mode)
    for edit in EDITS.values():
        edit(local)
        edit(mount / "f")
        mount.settle()
        if edit is EDITS["mmap"] or edit is EDITS["shrink"]:
            assert container.get("f") == local.read_bytes()


@pytest.mark.parametrize("block_size", [0, 8 * MIB], ids=["no_blocks", "blocks"])
def test_an_edit_of_a_large_file_sends_only_the_change(server, host, store, mode, block_size):
    server.seed(store, {"f": GIB}, block_size)
    mount = host.mount(store, *mode)
    with server.traffic() as traffic:
        append(mount / "f", b"end")
        mount.settle()
        patch(mount / "f", GIB // 2 + 5, b"middle")
        mount.settle()
    assert traffic.bytes_up + traffic.bytes_down < 20 * MIB, traffic
    assert store.get("f", GIB - 5, 99) == seeded("f", GIB - 5, 5) + b"end"
    assert store.get("f", GIB // 2, 16) == seeded("f", GIB // 2, 5) + b"middle" + seeded("f", GIB // 2 + 11, 5)


def test_a_file_that_spark_wrote_can_be_appended_to_and_patched(host, lake, mode):
    lake.dfs.get_file_client("f").upload_data(noise(SIZE), overwrite=True)
    mount = host.mount(lake, *mode)
    append(mount / "f", b"end")
    patch(mount / "f", 0, b"start")
    mount.settle()
    assert lake.dfs.get_file_client("f").download_file().readall() == b"start" + noise(SIZE)[5:] + b"end"


def test_many_fsyncs_do_not_use_up_the_blocks(server, host, flat):
    server.seed(flat, {"log": 64 * MIB}, 8 * MIB)
    with open(host.mount(flat) / "log", "ab", buffering=0) as file:
        for _ in range(200):
            file.write(b"line\n")
            os.fsync(file.fileno())
    assert flat.get("log", 64 * MIB, MIB) == b"line\n" * 200
    assert len(flat.blob("log").get_block_list()[0]) < 50


def test_a_blob_at_the_limit_of_blocks_can_still_grow(server, host, flat):
    size = 50_000 * KIB
    server.seed(flat, {"log": size}, KIB)
    append(host.mount(flat) / "log", noise(20 * MIB))
    assert flat.get("log") == seeded("log", 0, size) + noise(20 * MIB)


def test_copy_file_range_copies_on_the_server(server, host, store, mode):
    server.seed(store, {"from": GIB})
    mount = host.mount(store, *mode)
    with server.traffic() as traffic:
        with open(mount / "from", "rb") as source, open(mount / "to", "wb") as destination:
            copy_file_range(source.fileno(), destination.fileno(), GIB)
        assert mount.settle().sizes() == {"from": GIB, "to": GIB}
    assert traffic.bytes_up + traffic.bytes_down < 8 * MIB, traffic
    assert all(store.get("to", at, 64) == seeded("from", at, 64) for at in range(0, GIB, 99 * MIB))


@pytest.mark.parametrize("then", ["rm from", "echo new > from", "mv from elsewhere"])
def test_a_copy_does_not_depend_on_what_happens_to_its_source(server, host, store, mode, then):
    server.seed(store, {"from": 20 * MIB})
    mount = host.mount(store, *mode)
    server.model(write_ms=50)
    with open(mount / "from", "rb") as source, open(mount / "to", "wb") as destination:
        copy_file_range(source.fileno(), destination.fileno(), GIB)
        sh(then, mount.path)
    assert mount.settle().get("to") == seeded("from", 0, 20 * MIB)


def test_a_file_written_in_any_order_is_whole(mount):
    data, pieces = noise(24 * MIB), [*range(0, 24, 2), *range(23, 0, -2)]
    with open(mount / "f", "w+b", buffering=0) as file:
        file.write(bytes(len(data)))
        for piece in pieces:
            os.pwrite(file.fileno(), data[piece * MIB : (piece + 1) * MIB], piece * MIB)
    assert mount.settle().get("f") == data


def test_all_handles_of_a_file_share_one_state(mount):
    with open(mount / "f", "w+b", buffering=0) as first, open(mount / "f", "ab", buffering=0) as second:
        first.write(b"abc")
        second.write(b"def")
        assert (mount / "f").read_bytes() == b"abcdef"
        assert [(entry.name, entry.stat().st_size) for entry in os.scandir(mount.path)] == [("f", 6)]
        os.truncate(mount / "f", 2)
        second.write(b"!")
        assert os.pread(first.fileno(), 9, 0) == b"ab!"
    assert mount.settle().get("f") == b"ab!"


def test_appends_from_many_threads_all_arrive(mount):
    lines = [b"%d\n" % n for n in range(120)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda line: append(mount / "log", line), lines))
    assert sorted(mount.settle().get("log").splitlines(keepends=True)) == sorted(lines)


def test_two_processes_close_one_large_file_at_once(mount, scratch):
    (scratch / "data").write_bytes(noise(32 * MIB))
    half = f"dd if={scratch}/data of=f bs=1M count=16 conv=notrunc status=none"
    sh(f"{half} & first=$!; {half} skip=16 seek=16; wait $first", mount.path)
    assert mount.settle().get("f") == noise(32 * MIB)


def test_writing_goes_on_during_a_commit(server, mount):
    server.model(write_ms=10)
    done = threading.Event()
    with open(mount / "f", "wb", buffering=0) as file, ThreadPoolExecutor() as pool:

        def keep_syncing():
            while not done.is_set():
                os.fsync(file.fileno())

        syncing = pool.submit(keep_syncing)
        try:
            for n in range(200):
                file.write(noise(100 * KIB, n))
        finally:
            done.set()
        syncing.result()
    assert mount.settle().get("f") == b"".join(noise(100 * KIB, n) for n in range(200))


def test_pages_written_after_close_are_stored(mount):
    script = """if True:
        import ctypes, os
        libc, descriptor = ctypes.CDLL(None), os.open("f", os.O_RDWR | os.O_CREAT)
        libc.mmap.restype = ctypes.c_void_p
        os.ftruncate(descriptor, 4)
        pages = libc.mmap(None, ctypes.c_size_t(4), 3, 1, descriptor, ctypes.c_long(0))
        os.close(descriptor)
        ctypes.memmove(pages, b"late", 4)
    """
    subprocess.run([sys.executable, "-c", script], cwd=mount.path, check=True)
    assert eventually(lambda: mount.container.get("f") == b"late")


def test_exclusive_creation(mount):
    with open(mount / "f", "x"), fails_with(EEXIST):
        os.open(mount / "f", os.O_CREAT | os.O_EXCL)
    (mount / "g").write_bytes(b"g")
    with fails_with(EEXIST):
        rename_no_replace(mount / "g", mount / "f")
    assert mount.settle().files() == {"f": b"", "g": b"g"}


def test_a_nameless_file_shows_only_once_linked(mount):
    for name in (None, "named"):
        descriptor = os.open(mount.path, os.O_TMPFILE | os.O_RDWR, 0o644)
        os.write(descriptor, b"data")
        os.fsync(descriptor)
        assert (os.listdir(mount.path), mount.settle().names()) == ([], [])
        if name:
            os.link(f"/proc/self/fd/{descriptor}", mount / name, src_dir_fd=0, follow_symlinks=True)
        os.close(descriptor)
    assert mount.settle().files() == {"named": b"data"}


@pytest.mark.parametrize("script", ["rm f", "echo new > g; mv g f", "rm f; echo new > f"])
def test_an_unlinked_or_replaced_file_stays_usable(server, host, store, mode, script):
    server.seed(store, {"f": SIZE})
    mount = host.mount(store, *mode)
    with open(mount / "f", "r+b", buffering=0) as file:
        sh(script, mount.path)
        mount.settle()
        file.write(b"abc")
        os.fsync(file.fileno())
        assert file.read() == seeded("f", 3, SIZE - 3)
        assert os.fstat(file.fileno()).st_nlink == 0
    assert mount.settle().files() == tree(mount.path) == ({} if script == "rm f" else {"f": b"new\n"})


@pytest.mark.parametrize("size", [3, 20 * MIB])
def test_an_open_file_follows_its_renames(mount, size):
    (mount / "d").mkdir()
    with open(mount / "d/f", "wb", buffering=0) as file:
        file.write(noise(size))
        (mount / "d/f").rename(mount / "d/g")
        (mount / "d").rename(mount / "e")
        file.write(b"end")
    assert mount.settle().files() == {"e/g": noise(size) + b"end"}
    with fails_with(ENOENT):
        (mount / "d/f").stat()


@everywhere
def test_link_publishes_an_independent_copy(host, store, mode):
    mount = host.mount(store, *mode)
    (mount / "f").write_bytes(b"1")
    os.link(mount / "f", mount / "g")
    assert store.get("g") == b"1"
    append(mount / "f", b"2")
    assert (mount / "g").stat().st_nlink == 1
    assert mount.settle().files() == tree(mount.path) == {"f": b"12", "g": b"1"}


def test_locks_bind_the_processes_of_one_host(host, flat):
    mount = host.mount(flat)
    with open(mount / "f", "wb") as file:
        for lock in ("flock", "lockf"):
            script = f"import fcntl; fcntl.{lock}(open('f', 'ab'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
            for held, status in ((fcntl.LOCK_EX, 1), (fcntl.LOCK_UN, 0)):
                getattr(fcntl, lock)(file, held)
                assert subprocess.run([sys.executable, "-c", script], cwd=mount.path).returncode == status


def test_the_source_of_a_copy_outlasts_its_commit(server, host, flat):
    server.seed(flat, {"source": 9 * MIB})
    mount = host.mount(flat)
    server.fail("stall", writes=True, path="copy")
    with ThreadPoolExecutor() as pool:
        try:
            copying = pool.submit(sh, "cp source copy", mount.path)
            assert eventually(lambda: server.faults_left() == 0)
            removing = pool.submit((mount / "source").unlink)
            assert not eventually(removing.done, 0.5)
        finally:
            server.heal()
        copying.result(), removing.result()
    assert flat.files() == {"copy": seeded("source", 0, 9 * MIB)}


def test_a_mapping_and_handles_of_every_kind_agree(host, flat, mode):
    mount, rng, size = host.mount(flat, *mode), random.Random(1), 300_000
    expected = bytearray(noise(size))
    with open(mount / "f", "wb", buffering=0) as writer, open(mount / "f", "r+b", buffering=0) as both:
        writer.write(expected)
        with mmap.mmap(both.fileno(), 0) as pages:
            for _ in range(800):
                at, file = rng.randrange(size), rng.choice([writer, both, None])
                end, step = min(size, at + rng.choice([10, 4096, 70_000])), rng.random()
                if step < 0.03:
                    os.ftruncate(both.fileno(), at)
                    os.ftruncate(both.fileno(), size)
                    expected[at:] = bytes(size - at)
                elif step < 0.3:
                    assert (os.pread(both.fileno(), end - at, at) if file else pages[at:end]) == expected[at:end]
                elif file:
                    expected[at:end] = rng.randbytes(end - at)
                    os.pwrite(file.fileno(), expected[at:end], at)
                else:
                    pages[at:end] = expected[at:end] = rng.randbytes(end - at)
    assert mount.settle().get("f") == expected


# Counts in the second word of a file's last page until the third is set, and fails if a count is lost.
COUNT_IN_A_MAPPING = """
import mmap, sys
file = open(sys.argv[1], "r+b")
words, count = memoryview(mmap.mmap(file.fileno(), 0))[-4096:].cast("Q"), 0
print(flush=True)
while not words[2]:
    assert words[1] == count
    words[1] = count = count + 1
"""


@pytest.mark.parametrize("way", ["write", "copy"])
@pytest.mark.parametrize("access", ["O_WRONLY", "O_RDWR"])
def test_a_write_and_a_busy_mapping_of_its_page_never_undo_each_other(host, flat, access, way):
    # A long write reaches the daemon in pieces, which gives the mapping time to bring the last page back.
    path, page = host.mount(flat) / "f", 3 * MIB
    flat.put_all({f"source{number}": bytes(page) + number.to_bytes(8) for number in range(2)})
    with open(os.open(path, getattr(os, access) | os.O_CREAT | os.O_EXCL), "wb", buffering=0) as writer:
        writer.write(bytes(page + 4096))
        command = [sys.executable, "-c", COUNT_IN_A_MAPPING, path]
        with open(path, "rb") as reader, subprocess.Popen(command, stdout=subprocess.PIPE) as mapper:
            mapper.stdout.readline()
            try:
                for number in range(100):
                    word = (number % 2).to_bytes(8)
                    if way == "write":
                        os.pwrite(writer.fileno(), bytes(page) + word, 0)
                    else:
                        with open(path.with_name(f"source{number % 2}"), "rb") as source:
                            copy_file_range(source.fileno(), writer.fileno(), page + 8)
                    assert os.pread(reader.fileno(), 8, page) == word
            finally:
                os.pwrite(writer.fileno(), b"stop", page + 16)
                eventually(lambda: mapper.poll() is not None) or mapper.kill()
        assert mapper.returncode == 0
    assert flat.get("f", page, 8) == word
