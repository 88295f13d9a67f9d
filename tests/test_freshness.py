"""Promise 4: fresh in a second, counting every cache in the way."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from errno import ESTALE

import pytest

from harness import append, eventually, tree

BEFORE = dict.fromkeys(["same", "longer", "shorter", "gone", "to_folder", "to_file/f", "gone_folder/f"], b"aaaa")
AFTER = {"same": b"bbbb", "longer": b"bbbbbb", "shorter": b"b", "new": b"n", "to_folder/f": b"f", "to_file": b"t"}


def change_outside(store):
    for name in reversed(store.names()):
        if name not in ("same", "longer", "shorter"):
            store.delete(name)
    store.put_all(AFTER)


@pytest.mark.parametrize("look", ["by_listing", "by_name"])
@pytest.mark.parametrize("seconds", [0, 1])
def test_outside_changes_show_within_the_freshness(host, store, look, seconds):
    store.put_all(BEFORE)
    mount = host.mount(store, *([] if seconds else ["--freshness", "0s"]))
    assert tree(mount.path) == BEFORE
    assert not (mount / "new").exists()
    change_outside(store)
    time.sleep(seconds)
    if look == "by_listing":
        assert tree(mount.path) == AFTER
    assert {name: (mount / name).stat().st_size for name in AFTER} == {name: len(AFTER[name]) for name in AFTER}
    assert {name: (mount / name).read_bytes() for name in AFTER} == AFTER
    assert not (mount / "gone").exists() and not (mount / "gone_folder").exists()


def test_the_kernels_cache_does_not_add_to_the_daemons(host, flat):
    """A name first asked of the daemon late in its listing's life gets only what is left of that life."""
    flat.put_all({"a": b"old", "b": b"old"})
    mount = host.mount(flat)
    os.listdir(mount.path)
    flat.put_all({"a": b"newer", "c": b"newer"})
    changed = time.monotonic()
    time.sleep(0.7)
    (mount / "a").stat(), (mount / "c").exists()
    time.sleep(max(0, changed + 1 - time.monotonic()))
    assert [(mount / name).read_bytes() for name in "ac"] == [b"newer"] * 2


def test_a_file_in_constant_use_stays_fresh(host, flat, mode):
    mount = host.mount(flat, *mode, "--freshness", "200ms")
    (mount / "f").write_bytes(b"0")
    mount.settle()
    for version in range(1, 6):
        flat.put("f", b"%d" % version)
        deadline = time.monotonic() + 0.2
        while time.monotonic() < deadline:
            try:
                (mount / "f").read_bytes()
            except OSError as error:
                assert error.errno == ESTALE, "until the freshness runs out, an open may find the version that is gone"
        assert (mount / "f").read_bytes() == b"%d" % version


def test_folders_on_a_path_in_constant_use_stay_fresh_and_cheap(server, host, flat):
    mount = host.mount(flat, "--freshness", "300ms")
    (mount / "a/b/c").mkdir(parents=True)

    def keep_using(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            (mount / "a/b/c/absent").exists()

    began = time.monotonic()
    with server.traffic() as traffic:
        keep_using(1.5)
    assert sum(traffic.requests.values()) <= 10 * ((time.monotonic() - began) / 0.3 + 2), traffic.requests
    for name in ("a/b/c", "a/b"):
        flat.delete(name)
    keep_using(0.3)
    assert not (mount / "a/b/c").exists() and not (mount / "a/b").exists()


def test_sibling_folders_in_constant_use_stay_fresh_by_one_listing(server, host, store):
    server.seed(store, {f"set/d{n}/f": 1 for n in range(40)})
    folders = sorted((host.mount(store, "--freshness", "500ms") / "set").iterdir())

    def keep_using(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert not any((folder / "absent").exists() for folder in folders)

    keep_using(0.2)
    before = len(server.log())
    keep_using(2)
    asked_alone = [it["name"] for it in server.log()[before:] if it["operation"] == "GetProperties"]
    assert sum(name.count("/") == 1 for name in asked_alone) < len(folders), asked_alone
    for name in reversed(store.names()):
        if name.startswith("set/d0"):
            store.delete(name)
    keep_using(0.5)
    assert not folders[0].exists()


def test_an_open_reader_does_not_keep_others_stale(host, flat):
    flat.put("f", b"old")
    mount = host.mount(flat, "--freshness", "0s")
    with open(mount / "f", "rb") as old:
        assert old.read() == b"old"
        flat.put("f", b"newer")
        assert (mount / "f").read_bytes() == b"newer"
        append(mount / "f", b"!")
    assert flat.get("f") == b"newer!"


def test_an_idle_mount_sends_nothing(server, host, store, mode):
    server.seed(store, {f"d{d}/f{f}": 100 for d in range(3) for f in range(20)})
    mount = host.mount(store, *mode)
    tree(mount.path)
    (mount / "new").write_bytes(b"1")
    mount.settle()
    time.sleep(1.5)
    with server.traffic() as traffic:
        time.sleep(2)
    assert traffic.requests == {}


def test_a_slow_listing_does_not_undo_local_changes(server, host, store, mode):
    mount = host.mount(store, *mode, "--freshness", "100ms")
    server.model(list_entry_us=5000)
    (mount / "d").mkdir()
    done = threading.Event()

    def keep_listing():
        while not done.is_set():
            list(os.walk(mount.path))

    with ThreadPoolExecutor() as pool:
        listing = pool.submit(keep_listing)
        try:
            for n in range(25):
                (mount / f"d/{n}").write_bytes(b"1")
                append(mount / f"d/{n}", b"2")
                (mount / f"d/{n - 1}").unlink(missing_ok=n == 0)
                time.sleep(0.02)
                assert tree(mount / "d") == {str(n): b"12"}
        finally:
            done.set()
        listing.result()


def test_the_roots_time_follows_an_outside_change(host, flat):
    """Python's importer looks for new modules only when it does."""
    mount = host.mount(flat, "--read-only", "--freshness", "200ms")
    assert not (mount / "new.py").exists()
    before = mount.path.stat().st_mtime_ns
    flat.put("new.py", b"")
    time.sleep(0.2)
    assert (mount / "new.py").exists()
    assert eventually(lambda: mount.path.stat().st_mtime_ns > before, 3)
