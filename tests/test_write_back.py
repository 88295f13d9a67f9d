"""What `--write-back` promises in place of promise 1."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from errno import EIO

import pytest

from harness import MIB, append, eventually, fails_with, noise, rename_no_replace, sh, tree


@pytest.fixture
def mode():
    return ["--write-back"]


def hold_writes(server, path=""):
    server.fail("stall", writes=True, path=path, times=10**6)


def crash_and_restart(server, host, **model):
    host.kill()
    assert eventually(lambda: server.in_flight() == 0)
    server.heal()
    server.model(**model)
    host.start()


def test_changes_return_from_the_journal_and_survive_a_crash(server, host, store, mode):
    store.put_all({"edited": b"1", "gone": b"1", "old": b"1"})
    mount = host.mount(store, *mode)
    hold_writes(server)
    sh("mkdir d; echo a > d/a; chmod 700 d/a; printf 2 >> edited; rm gone", mount.path)
    # Not `mv`, which asks for RENAME_NOREPLACE and so waits for the service.
    (mount / "d/a").rename(mount / "d/b")
    (mount / "old").rename(mount / "d/new")
    (mount / "big").write_bytes(noise(10 * MIB))
    wanted = {"d/b": b"a\n", "edited": b"12", "d/new": b"1", "big": noise(10 * MIB)}
    assert tree(mount.path) == wanted
    host.restart(crash=True)
    crash_and_restart(server, host, write_ms=200)
    assert tree(mount.path) == wanted, "the mount must not show the state from before its unsent work"
    assert mount.settle().files() == wanted
    assert (mount / "d/b").stat().st_mode == 0o100700


@pytest.mark.parametrize("command", [["sync"], ["unmount", "/mnt/data"], ["stop"]], ids=lambda words: words[0])
def test_these_commands_wait_for_the_service(server, mount, command):
    server.model(write_ms=300)
    sh("mkdir d; echo a > d/a; echo b > b", mount.path)
    mount.host.run(*command)
    assert mount.container.files() == {"d/a": b"a\n", "b": b"b\n"}


def test_a_refusal_parks_the_change_and_those_that_depend_on_it(server, mount):
    server.fail({"error": {"status": 403, "code": "AuthorizationPermissionMismatch"}}, writes=True, path="no", times=99)
    sh("echo 1 > no; echo 2 >> no; echo 3 > fine", mount.path)
    assert "recover" in mount.host.run("sync", status=1).stderr
    assert mount.container.files() == {"fine": b"3\n"}
    server.heal()
    while parked := mount.host.parked():
        mount.host.run("recover", "retry", parked[0]["id"])
    assert mount.settle().files() == {"fine": b"3\n", "no": b"1\n2\n"}


def test_a_failed_replacement_keeps_the_file_that_it_replaces(server, host, store, mode):
    store.put("old", b"only copy")
    mount = host.mount(store, *mode)
    refusal = {"error": {"status": 403, "code": "AuthorizationPermissionMismatch"}}
    server.fail(refusal, writes=True, path="backup", times=99)
    server.model(write_ms=200)
    (mount / "old").rename(mount / "backup")
    (mount / "old").write_bytes(b"new")
    host.run("sync", status=1)
    assert store.get("old") == b"only copy"


def test_a_temporary_name_a_time_and_a_rename_become_one_request(server, mount):
    with server.traffic() as traffic:
        for n in range(50):
            (mount / f".tmp{n}").write_bytes(b"data")
            os.utime(mount / f".tmp{n}", (1e9, 1e9))
            (mount / f".tmp{n}").rename(mount / f"f{n}")
        mount.settle()
    assert mount.container.files() == {f"f{n}": b"data" for n in range(50)}
    assert traffic.total < 100, traffic


def test_deletes_are_batched(server, host, flat, mode):
    server.seed(flat, {f"d/f{n}": 1 for n in range(600)})
    mount = host.mount(flat, *mode)
    server.model(write_ms=30)
    with server.traffic() as traffic:
        sh("rm -r d", mount.path)
        assert mount.settle().names() == []
    assert traffic.total < 150, traffic


def test_independent_changes_are_sent_together(server, mount):
    hold_writes(server)
    for n in range(16):
        (mount / f"f{n}").write_bytes(b"1")
    assert eventually(lambda: server.in_flight() >= 16)


COMMITS = {
    "marker": ("_SUCCESS", lambda mount: (mount / "_SUCCESS").touch()),
    "link": ("commit", lambda mount: os.link(mount / "tmp", mount / "commit")),
    "no_replace": ("commit", lambda mount: rename_no_replace(mount / "tmp", mount / "commit")),
    "delta": (entry := f"_delta_log/{0:020}.json", lambda mount: (mount / "tmp").rename(mount / entry)),
}


@pytest.mark.parametrize("kind", COMMITS)
def test_a_commit_does_not_overtake_earlier_data(server, mount, kind):
    name, commit = COMMITS[kind]
    sh("mkdir _delta_log part; echo 1 > tmp", mount.path)
    store = mount.settle()
    hold_writes(server, "part/data")
    (mount / "part/data").write_bytes(b"rows")
    with ThreadPoolExecutor() as pool:
        committing = pool.submit(commit, mount)
        time.sleep(0.7)
        early, returned = store.get(name), committing.done()
        server.heal()
        committing.result()
    assert early is None
    assert kind == "marker" or not returned
    assert {name, "part/data"} <= set(mount.settle().sizes())


def test_rmdir_deletes_only_the_marker(host, flat, mode):
    mount = host.mount(flat, *mode, "--freshness", "1h")
    (mount / "d").mkdir()
    assert os.listdir(mount / "d") == []
    mount.settle().put("d/theirs", b"1")
    sh("rmdir d || true", mount.path)
    assert mount.settle().files() == {"d/theirs": b"1"}


def test_unsent_work_is_never_replayed_into_another_container(server, host, mode):
    first, second = server.account().new_container(), server.account().new_container()
    mount = host.mount(first, *mode)
    hold_writes(server)
    (mount / "f").write_bytes(b"1")
    host.kill()
    table = host.home / "mounts.toml"
    table.write_text(table.read_text().replace(first.name, second.name))
    crash_and_restart(server, host)
    host.run("sync", status=None)
    assert (os.listdir(mount.path), second.names()) == ([], [])
    host.kill()
    table.write_text(table.read_text().replace(second.name, first.name))
    host.start()
    assert mount.settle().files() == {"f": b"1"}


@pytest.mark.parametrize("damage", ["flipped_entry", "flipped_data", "torn_end"])
def test_a_damaged_journal_entry_is_set_aside_and_the_rest_replays(server, host, flat, mode, damage):
    mount = host.mount(flat, *mode)
    hold_writes(server)
    files = {f"file-{n}": f"content {n}".encode() * 50 for n in range(5)}
    for name, data in files.items():
        (mount / name).write_bytes(data)
    host.kill()
    victim = "file-4" if damage == "torn_end" else "file-2"
    mark = files[victim][:9] if damage == "flipped_data" else victim.encode()
    holders = [path for path in (host.home / "journal").rglob("*") if path.is_file() and mark in path.read_bytes()]
    assert holders, "the journal's layout has changed"
    for path in holders:
        data = path.read_bytes()
        path.write_bytes(data[: data.index(mark)] if damage == "torn_end" else data.replace(mark, mark.upper()))
    crash_and_restart(server, host)
    host.run("sync", status=None)
    del files[victim]
    assert flat.files() == files
    assert "damaged" in host.log()
    append(mount / "later", b"1")
    assert eventually(lambda: flat.get("later") == b"1")


@pytest.mark.parametrize("lost", ["records", "records_and_bytes"])
def test_files_that_had_one_spool_in_turn_are_never_mixed(server, host, flat, mode, lost):
    """A power cut can lose the record that the first was sent, and the bytes of the second."""
    mount = host.mount(flat, *mode)
    for attempt in range(10):
        server.heal()
        (mount / f"first{attempt}").write_bytes(b"one" * 100)
        mount.settle()
        before = {path: path.read_bytes() for path in (host.home / "journal").rglob("*.spool")}
        hold_writes(server)
        (mount / f"second{attempt}").write_bytes(b"two" * 100)
        if before and set((host.home / "journal").rglob("*.spool")) == set(before):
            break
    else:
        pytest.fail("no spool was used twice")
    host.kill()
    (journal,) = (host.home / "journal").glob("*/journal")
    journal.write_bytes(b"\n".join(line for line in journal.read_bytes().split(b"\n") if b'{"done"' not in line))
    for path, data in before.items() if lost == "records_and_bytes" else []:
        path.write_bytes(data)
    crash_and_restart(server, host)
    host.run("sync", status=None)
    assert flat.get(f"first{attempt}") == b"one" * 100
    assert flat.files().get(f"second{attempt}") == (b"two" * 100 if lost == "records" else None)


def test_recover_never_saves_damaged_bytes(server, host, flat, mode, scratch):
    mount = host.mount(flat, *mode)
    hold_writes(server)
    (mount / "f").write_bytes(b"own bytes")
    host.kill()
    (spool,) = (host.home / "journal").rglob("*.spool")
    spool.write_bytes(b"an earlier file's bytes")
    crash_and_restart(server, host)
    host.run("sync", status=1)
    [parked] = host.parked()
    assert "9 B" in host.run("recover", "save", parked["id"], scratch / "saved", status=None).stderr
    assert (scratch / "saved").read_bytes() == bytes(9)


def test_holes_show_nothing_of_an_earlier_file(host, flat, mode):
    mount = host.mount(flat, *mode)
    for n in range(5):
        (mount / f"full{n}").write_bytes(b"x" * 9000)
        mount.settle()
        with open(mount / f"sparse{n}", "w+b", buffering=0) as file:
            os.pwrite(file.fileno(), b"y", 5000)
            assert file.read() == bytes(5000) + b"y"
        assert mount.settle().get(f"sparse{n}") == bytes(5000) + b"y"
    assert eventually(lambda: not any((host.home / "journal").rglob("*.spool"))), "an idle mount keeps no old bytes"


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_file_that_returns_to_its_name_over_a_new_one_meets_no_conflict(server, mount, is_stored):
    server.model(write_ms=300)
    (mount / "a").write_bytes(b"first")
    mount.settle() if is_stored else time.sleep(0.1)
    (mount / "a").rename(mount / "b")
    with (mount / "a").open("wb"):
        (mount / "b").rename(mount / "a")
    (mount / "a").write_bytes(b"second")
    assert mount.settle().files() == {"a": b"second"}


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_full_log_refuses_new_work_and_keeps_what_is_open(server, host, flat, mode):
    flat.put("open", b"old")
    mount = host.mount(flat, *mode, "--freshness", "1h")
    os.listdir(mount.path)
    with open(mount / "open", "r+b", buffering=0) as file:
        server.fail("busy", writes=True, times=10**8)
        with fails_with(EIO):
            for n in range(60_000):
                (mount / f"d{n}").mkdir()
        file.write(b"new")
    server.heal()
    assert eventually(lambda: flat.get("open") == b"new", 300)
