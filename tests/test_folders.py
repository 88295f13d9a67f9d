"""Folders: real ones, marked ones, and those that are only a prefix."""

import os
from concurrent.futures import ThreadPoolExecutor
from errno import EISDIR, ENOTDIR, ENOTEMPTY

import pytest

from harness import eventually, fails_with, seeded, sh, tree


def test_rmdir_asks_the_service(server, host, store):
    mount = host.mount(store, "--freshness", "1h")
    (mount / "d").mkdir()
    assert os.listdir(mount / "d") == []
    store.put("d/theirs", b"1")
    server.fail("empty_page", times=2)
    with fails_with(ENOTEMPTY):
        (mount / "d").rmdir()


def test_a_folder_with_files_never_seen_is_not_empty(host, store, mode):
    store.put("full/f", b"1")
    mount = host.mount(store, *mode)
    (mount / "empty").mkdir()
    for action in ((mount / "full").rmdir, lambda: (mount / "empty").rename(mount / "full")):
        with fails_with(ENOTEMPTY):
            action()


def test_a_folder_with_only_an_open_new_file_is_not_empty(mount):
    (mount / "d").mkdir()
    with open(mount / "d/f", "wb"), fails_with(ENOTEMPTY):
        (mount / "d").rmdir()


def test_bare_prefixes_are_folders(host, store, mode):
    store.put("a/b/c/f", b"1")
    mount = host.mount(store, *mode)
    assert sh("cat a/b/c/f; mv a z; cat z/b/c/f", mount.path) == "11"
    assert mount.settle().files() == {"z/b/c/f": b"1"}
    assert store.names("a") == []


def test_a_bare_prefix_outlives_its_last_file_here(host, flat, mode):
    flat.put_all({"a/b/f": b"1", "c/f": b"1"})
    mount = host.mount(flat, *mode, "--freshness", "0s")
    sh("rm a/b/f; mv c/f f", mount.path)
    mount.settle()
    sh("test -d a/b; echo 2 > c/g; rmdir a/b a", mount.path)
    assert mount.settle().files() == {"f": b"1", "c/g": b"2\n"}
    assert flat.names("a") == []


def test_both_kinds_of_marker_move_and_go(server, host, flat, mode):
    server.seed(flat, {"d/slash/": 0, "gone/": 0})
    flat.put("d/marked", b"", metadata={"hdi_isfolder": "true"})
    mount = host.mount(flat, *mode)
    sh("mv d e; rmdir gone; test -d e/slash -a -d e/marked", mount.path)
    assert {name.rstrip("/") for name in mount.settle().names()} - {"e"} == {"e/marked", "e/slash"}


def test_a_folder_made_moved_and_removed_leaves_nothing(mount, elsewhere):
    sh("mkdir d; mv d e; rmdir e", mount.path)
    assert (os.listdir(elsewhere(mount)), mount.container.names()) == ([], [])


def test_rename_keeps_to_posix(mount):
    sh("mkdir d empty; echo 1 > d/f; echo 2 > f", mount.path)
    mount.settle()
    with fails_with(EISDIR):
        (mount / "f").rename(mount / "empty")
    with fails_with(ENOTDIR):
        (mount / "d").rename(mount / "f")
    (mount / "d").rename(mount / "empty")
    sh("mv f d; mv empty f", mount.path)
    assert mount.settle().files() == tree(mount.path) == {"d": b"2\n", "f/f": b"1\n"}


def test_a_folder_rename_takes_no_neighbour_along(host, store, mode):
    neighbours = dict.fromkeys(["d-1", "d.txt", "d0/f", "dd/f"], b"1")
    store.put_all(neighbours | {"d/f": b"2"})
    mount = host.mount(store, *mode)
    (mount / "d").rename(mount / "e")
    assert mount.settle().files() == neighbours | {"e/f": b"2"}


def test_a_folder_rename_on_a_flat_account_is_finished_after_a_crash(server, host, flat, mode):
    names = [f"d{n % 4}/f{n}" for n in range(200)]
    server.seed(flat, {f"old/{name}": 10 for name in names})
    mount = host.mount(flat, *mode)
    server.fail("stall", writes=True, skip=60, times=1000)
    with ThreadPoolExecutor() as pool:
        pool.submit((mount / "old").rename, mount / "new")
        assert eventually(lambda: server.faults_left() < 1000)
        host.kill()
    assert flat.sizes("old") and flat.sizes("new"), "the crash came at the wrong moment"
    server.heal()
    host.start().run("sync")
    assert flat.files() == tree(mount.path) == {f"new/{name}": seeded(f"old/{name}", 0, 10) for name in names}


@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.long)])
def test_a_folder_rename_on_a_lake_is_one_request(server, host, lake, mode, count):
    server.seed(lake, {f"old/f{n}": 1 for n in range(count)})
    mount = host.mount(lake, *mode)
    with server.traffic() as traffic:
        (mount / "old").rename(mount / "new")
        mount.settle()
    assert traffic.requests["RenamePath"] == 1 and traffic.total < 10 and traffic.bytes_down < 100_000, traffic
    assert (mount / "new/f7").read_bytes() == seeded("old/f7", 0, 1)


def test_a_listing_gives_each_name_once_while_the_folder_changes(server, host, store):
    names = {f"f{n}" for n in range(3000)}
    server.seed(store, {f"d/{name}": 1 for name in names})
    mount, seen = host.mount(store, "--write-back"), []
    server.model(page_size=500)
    for entry in os.scandir(mount / "d"):
        seen.append(entry.name)
        if entry.name.endswith("0"):
            os.unlink(entry)
    assert sorted(seen) == sorted(names)


@pytest.mark.parametrize("scheme", ["abfss", "wasbs"])
def test_either_scheme_works_on_either_account(host, store, scheme):
    service = "dfs" if scheme == "abfss" else "blob"
    store.source = f"{scheme}://{store.name}@{store.account.name}.{service}.core.windows.net/"
    sh("mkdir d; echo 1 > d/f; mv d e", host.mount(store).path)
    assert store.names() == ["e", "e/f"]


def test_a_file_that_is_opened_late_in_its_folders_rename_meets_no_conflict(server, host, flat):
    flat.put_all({"d/f": b"old", "d/g": b"old"})
    mount = host.mount(flat, "--freshness", "1h")
    (mount / "d/f").stat()
    server.fail("stall", operation="Batch")
    with ThreadPoolExecutor() as pool:
        moving = pool.submit((mount / "d").rename, mount / "e")
        try:
            assert eventually(lambda: server.faults_left() == 0)
            descriptor = os.open(mount / "d/f", os.O_WRONLY | os.O_APPEND)
        finally:
            server.heal()
        moving.result()
    os.write(descriptor, b"er")
    os.close(descriptor)
    assert flat.files() == {"e/f": b"older", "e/g": b"old"}


@pytest.mark.parametrize("before", [80, 99])
def test_the_folder_wins_though_a_short_listing_ends_before_it(server, host, flat, before):
    """A lookup lists a hundred entries, among which is the blob `x` and not the prefix `x/`."""
    server.seed(flat, {f"d/{name}": 1 for name in [*range(before), "x", *(f"x.{n}" for n in range(40)), "x/f"]})
    assert (host.mount(flat) / "d/x/f").exists()
