"""Unsent work and the cache: `sync`, `status`, `recover`, `cache`, and the drain in `unmount` and `stop`."""

import contextlib
import subprocess

import pytest

from harness import KIB, eventually, noise


def status(host):
    [mount] = host.json("status")["mounts"]
    return mount


@pytest.mark.parametrize("command", [["sync"], ["sync", "dbfs:/mnt/data/f"], ["unmount", "/mnt/data"], ["stop"], []])
def test_it_waits_for_the_service(host, flat, server, command):
    mounted = host.mount(flat, "--write-back")
    server.fail("stall", writes=True)
    (mounted / "f").write_bytes(b"unsent")
    assert status(host)["unsent"] == 1 and status(host)["unsent_bytes"] == 6
    if command:
        waiting = subprocess.Popen(host.command(*command), env=host.env)
    else:
        waiting = host.process
        waiting.terminate()
    assert eventually(server.in_flight) and waiting.poll() is None and flat.get("f") is None
    server.heal()
    assert waiting.wait() == 0 and flat.get("f") == b"unsent"


def test_unsent_work_survives_a_crash_and_a_forced_unmount(host, flat, server):
    mounted = host.mount(flat, "--write-back")
    server.fail("busy", writes=True, times=100_000)
    (mounted / "f").write_bytes(b"unsent")
    host.restart(crash=True)
    assert status(host)["unsent"] == 1
    host.run("unmount", "/mnt/data", "--force")
    host.restart(crash=True)
    [idle] = host.json("status")["idle_journals"]
    assert idle["mount_point"] == "/mnt/data" and "/mnt/data again" in host.run("sync", status=1).stderr
    server.heal()
    host.mount(flat)
    host.run("sync")
    assert flat.get("f") == b"unsent" and host.json("status")["idle_journals"] == []


@pytest.fixture
def stranded(host, flat, server):
    """Unsent work in the journal of a mount that cannot come up."""
    mounted = host.mount(flat, "--write-back")
    server.fail("busy", writes=True, times=100_000)
    (mounted / "f").write_bytes(b"unsent")
    host.kill()
    server.heal()
    host.run("secrets", "delete-secret", "test", flat.account.name)


def test_unsent_work_of_a_mount_that_is_down_is_not_passed_over(host, flat, stranded):
    host.start()
    assert "1 unsent" in host.run("recover").stderr
    for path in ("/mnt", "/mnt/data", "/mnt/data/f"):
        assert "1 unsent" in host.run("sync", path, status=1).stderr
    for command in (["unmount", "/mnt/data"], ["stop"]):
        assert "not stored" in host.run(*command, status=1).stderr
    host.secret("test", flat.account.name, flat.account.key)
    host.start().run("sync")
    assert flat.get("f") == b"unsent"


def test_the_journal_of_a_mount_that_is_gone_can_be_discarded(host, flat, stranded):
    [idle] = host.start().json("status")["idle_journals"]
    assert "still in the table" in host.run("recover", "discard", idle["id"], status=1).stderr
    host.run("unmount", "/mnt/data", "--force")
    assert f"recover discard {idle['id']}" in host.run("status").stderr
    assert "discarded 1 unsent change" in host.run("recover", "discard", idle["id"]).stdout
    assert "no idle journal" in host.run("recover", "discard", idle["id"], status=1).stderr
    assert list((host.home / "journal").iterdir()) == []
    host.mount(flat)
    host.run("sync")
    assert flat.names() == []


@pytest.fixture
def parked(host, flat, mode):
    """What this host wrote to `f`, after another writer got there first."""
    flat.put("f", b"base")
    mounted = host.mount(flat, *mode)
    with contextlib.suppress(OSError), open(mounted / "f", "r+b") as file:
        file.write(b"mine")
        file.flush()
        flat.put("f", b"theirs")
    assert eventually(lambda: host.json("recover"))
    [parked] = host.json("recover", "list")
    assert (parked["mount_point"], parked["path"]) == ("/mnt/data", "f")
    return parked["id"]


def test_parked_work_is_shown_saved_and_discarded(host, flat, parked):
    assert status(host)["parked"] == 1 and "lakemount recover" in host.run("status").stdout
    saved = host.folder / "saved"
    host.run("recover", "save", parked, saved)
    assert saved.read_bytes() == b"mine"
    assert "exists" in host.run("recover", "save", parked, saved, status=1).stderr and saved.exists()
    assert "nothing is parked" in host.run("recover", "save", "999", host.folder / "none", status=1).stderr
    assert not (host.folder / "none").exists()
    host.run("recover", "discard", parked)
    assert host.json("recover") == [] and flat.get("f") == b"theirs"
    host.run("unmount", "/mnt/data")


def test_parked_work_fails_every_drain_until_it_is_retried(host, flat, parked):
    for command in (["sync"], ["unmount", "/mnt/data"], ["stop"]):
        assert "lakemount recover" in host.run(*command, status=1).stderr
    host.start()
    host.run("recover", "retry", parked, status=1)
    assert flat.get("f") == b"theirs"
    [again] = host.json("recover")
    host.run("recover", "retry", again["id"], "--overwrite")
    assert flat.get("f") == b"mine"
    host.run("sync")


def test_warm_fills_the_cache_and_evict_empties_it(host, flat, server):
    files = {f"d/{number % 3}/{number}": noise(100 * KIB, number) for number in range(12)}
    flat.put_all(files | {"other": b"x"})
    mounted = host.mount(flat)
    warmed = host.json("cache", "warm", "dbfs:/mnt/data/d")
    assert (warmed["files_done"], warmed["bytes_done"]) == (12, 1200 * KIB)
    assert host.json("cache", "status")["used_bytes"] >= 1200 * KIB
    with server.traffic() as traffic:
        assert {name: (mounted / name).read_bytes() for name in files} == files
    assert traffic.bytes_down < 100 * KIB
    assert host.json("cache", "evict", mounted / "d")["freed_bytes"] >= 1200 * KIB
    assert host.json("cache", "status")["used_bytes"] < 100 * KIB
    assert "no live mount" in host.run("cache", "warm", "/mnt/absent", status=1).stderr
    assert "absent" in host.run("cache", "warm", "/mnt/data/absent", status=1).stderr
