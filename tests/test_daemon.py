"""The daemon's life, and `refresh-mounts` over a table that people edit."""

import errno
import os
import resource
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from harness import eventually, fails_with


def append(host, text):
    with open(host.home / "mounts.toml", "a") as table:
        table.write(text)


def entry(container, name, secret, rest="", endpoint=None):
    return f"""
[[mount]]
path = "/mnt/{name}"
source = "{container.source}"
endpoint = "{endpoint or container.endpoint}"
{rest}
[mount.config]
{container.key_setting} = "{secret}"
"""


def states(host):
    return {mount["mount_point"]: mount["state"] for mount in host.json("mounts")}


@pytest.fixture
def secret(host, flat):
    flat.put("f", b"content")
    return host.secret("kv", "key", flat.account.key)


def test_refresh_applies_hand_edits_and_leaves_the_rest_alone(host, flat, secret, server):
    table = host.home / "mounts.toml"
    table.write_text("".join(entry(flat, name, secret) for name in ("kept", "changed", "gone")))
    assert host.json("refresh-mounts")["added"] == ["/mnt/changed", "/mnt/gone", "/mnt/kept"]
    changed = entry(flat, "changed", secret, "read_only = true")
    table.write_text(entry(flat, "kept", secret) + changed + entry(flat, "gone/new", secret))
    with open(host.root / "mnt/kept/written", "wb", buffering=0) as file:
        file.write(b"before ")
        preview = host.run("refresh-mounts", "--dry-run").stdout
        assert preview == "would add /mnt/gone/new\nwould change /mnt/changed\nwould remove /mnt/gone\n1 unchanged\n"
        assert "/mnt/gone" in states(host)
        done = host.run("refresh-mounts").stdout
        assert done == "added /mnt/gone/new\nchanged /mnt/changed\nremoved /mnt/gone\n1 unchanged\n"
        file.write(b"after")
    assert flat.get("written") == b"before after" and (host.root / "mnt/gone/new/f").read_bytes() == b"content"
    with fails_with(errno.EROFS):
        (host.root / "mnt/changed/g").touch()


def test_a_broken_table_is_reported_and_live_mounts_keep_running(host, flat, secret):
    mounted = host.mount(flat)
    table = host.home / "mounts.toml"
    good = table.read_bytes()
    lines = good.count(b"\n")
    cases = {
        good + b"[[mount\n": f"{table}, line {lines + 1}: this is not TOML",
        good + entry(flat, "x", secret, "readonly = true").encode(): f"line {lines + 6}: unknown key `readonly`; did",
        good.replace(b"version = 1", b"version = 2"): "newer release",
        good.replace(b" = 1", " =\xa01".encode()): "no-break",
        good.replace(b"\n", b"\r"): "LF or CRLF line endings",
        b"": "the file is empty",
        good.decode().encode("utf-16"): "UTF-8",
    }
    for text, message in cases.items():
        table.write_bytes(text)
        for command in (["refresh-mounts"], ["unmount", "/mnt/data"]):
            assert message in host.run(*command, status=1).stderr
        assert (mounted / "f").read_bytes() == b"content" and table.read_bytes() == text
    host.stop()
    assert "UTF-8" in host.run("start", status=1).stderr
    table.write_bytes(b"\xef\xbb\xbf" + good.replace(b"\n", b"\r\n"))
    host.run("start")
    assert (mounted / "f").read_bytes() == b"content"


def test_a_key_written_into_the_table_moves_into_a_scope(host, flat, secret):
    append(host, entry(flat, "data", flat.account.key))
    assert "{{secrets/lakemount/" in host.run("refresh-mounts").stderr
    assert flat.account.key not in (host.home / "mounts.toml").read_text()
    assert (host.root / "mnt/data/f").read_bytes() == b"content"


def test_after_kill_start_brings_every_mount_back_at_the_same_root(host, flat, secret):
    append(host, entry(flat, "a", secret) + entry(flat, "with space/b", secret))
    host.process.send_signal(signal.SIGHUP)
    host.run("wait", "/mnt/a")
    host.run("wait", "/mnt/with space/b")
    for _ in range(2):
        host.kill()
        assert "2 mounts" in host.run("start").stdout
        assert (host.root / "mnt/with space/b/f").read_bytes() == b"content"
        assert len(host.mount_points()) == 2


def test_a_bare_mount_point_refuses_writes_even_from_root(host, flat, secret):
    mounted = host.mount(flat)
    host.process.terminate()
    assert host.process.wait() == 0 and host.mount_points() == []
    assert states(host) == {"/mnt/data": "stopped"}
    with fails_with(errno.EPERM, errno.EROFS):
        (mounted / "stray").touch()
    (host.home / "mounts.toml").write_text("version = 1\n")
    host.start()
    assert not mounted.path.exists()


def test_mount_starts_a_daemon_and_only_one_ever_runs(host, flat, secret):
    host.stop()
    assert "not running" in host.run("stop").stdout
    assert "lakemount start" in host.run("status", status=1).stderr
    assert "gave up" in host.run("wait", "--timeout", 0, status=1).stderr
    starts = [subprocess.Popen(host.command("start"), env=host.env) for _ in range(4)]
    mounted = host.mount(flat)
    assert [start.wait() for start in starts] == [0] * 4 and eventually(lambda: len(host.pids()) == 1)
    assert "already running" in host.run("daemon", status=1).stderr
    assert "lakemount stop" in host.run("start", "--root", host.folder / "user", status=1).stderr
    assert "/mnt/absent is not served" in host.run("wait", "/mnt/absent", "--timeout", 0, status=1).stderr
    assert (mounted / "f").read_bytes() == b"content" and "mounted" in (host.home / "lakemount.log").read_text()
    limits = Path(f"/proc/{host.pids()[0]}/limits").read_text().split("Max open files")[1].split()
    assert int(limits[0]) == resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    host.stop()
    host.mount(flat, name="second")
    host.run("wait")
    assert len(host.mount_points()) == 2


def test_a_new_root_gives_the_old_one_back(host, flat, secret):
    host.mount(flat)
    host.kill()
    host.run("start", "--root", host.folder / "new")
    assert (host.folder / "new/mnt/data/f").read_bytes() == b"content"
    assert host.mount_points() == [] and list((host.root / "mnt").iterdir()) == []


def test_a_home_too_long_for_a_socket_path_works(new_host, flat):
    host = new_host()
    host.home = host.folder / ("long" * 40)
    host.env["LAKEMOUNT_HOME"] = str(host.home)
    host.start().mount(flat)
    assert (host.home / "control.sock").is_socket()


def test_a_broken_mount_stops_no_other_and_is_retried(host, flat, secret):
    append(host, entry(flat, "good", secret) + entry(flat, "late", "{{secrets/kv/late}}"))
    assert "put-secret kv late" in host.run("refresh-mounts", status=1).stderr
    assert states(host) == {"/mnt/good": "mounted", "/mnt/late": "failed"}
    with fails_with(errno.EPERM, errno.EROFS):
        (host.root / "mnt/late/stray").touch()
    host.secret("kv", "late", flat.account.key)
    host.run("wait", "/mnt/late/f")
    assert (host.root / "mnt/late/f").read_bytes() == b"content"


def test_a_silent_account_delays_no_other(host, flat, secret):
    host.stop()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        append(host, entry(flat, "a-dead", secret, endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}/x"))
        append(host, entry(flat, "good", secret))
        host.process = subprocess.Popen(host.command("daemon"), env=host.env)
        host.run("wait", "/mnt/good")
        host.mount(flat, name="new")
        assert states(host) == {"/mnt/a-dead": "starting", "/mnt/good": "mounted", "/mnt/new": "mounted"}
        host.run("unmount", "/mnt/a-dead")
        host.stop()
    assert not (host.root / "mnt/a-dead").exists()


def test_a_mount_that_someone_unmounts_comes_back(host, flat, secret):
    mounted = host.mount(flat)
    subprocess.run(["umount", mounted.path], check=True)
    assert eventually((mounted / "f").exists)


def test_a_busy_mount_goes_once_it_is_idle(host, flat, secret):
    mounted = host.mount(flat)
    (host.home / "mounts.toml").write_text("version = 1\n")
    with open(mounted / "f", "rb") as file:
        assert f"(pid {os.getpid()})" in host.run("refresh-mounts", status=1).stderr
        assert file.read() == b"content"
    assert eventually(lambda: not mounted.path.exists())


def test_settings_reach_the_cache_at_the_next_start(host):
    append(host, f'[settings]\ncache_size = "64 MiB"\ncache_folder = "{host.folder}/elsewhere"\nspeculation = false\n')
    assert "take effect" in host.run("refresh-mounts").stderr
    host.restart()
    assert host.json("cache", "status")["budget_bytes"] == 64 << 20 and (host.folder / "elsewhere").is_dir()


def test_nonsense_on_the_socket_harms_nothing(host):
    for message in (b"", b"\xff\n", b'{"version": 99, "request": "mounts"}\n', b'{"request": "MARKER"}\n'):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(str(host.home / "control.sock"))
            link.sendall(message)
            link.shutdown(socket.SHUT_WR)
            reply = link.makefile().read()
            assert '"failed"' in reply and "MARKER" not in reply
    assert host.json("mounts") == []


def test_a_hundred_mounts_and_volumes_come_up_and_send_nothing_while_idle(host, flat, secret, server):
    location = (
        f'name = "l"\nurl = "{flat.source}"\nendpoint = "{flat.endpoint}"\nconfig.{flat.key_setting} = "{secret}"'
    )
    append(host, f"[[location]]\n{location}\n")
    for number in range(50):
        append(host, f'[[mount]]\npath = "/mnt/m{number}"\nsource = "{flat.source}m{number}"\n')
        append(host, f'[[volume]]\nname = "c.s{number % 5}.v{number}"\nlocation = "{flat.source}v{number}"\n')
    host.restart()
    assert list(states(host).values()) == ["mounted"] * 100 and len(host.mount_points()) == 100
    with server.traffic() as traffic:
        assert len(host.json("refresh-mounts")["unchanged"]) == 100
        time.sleep(2.5)
    assert traffic.total == 0
    resident_kib = int(Path(f"/proc/{host.process.pid}/status").read_text().split("VmRSS:")[1].split()[0])
    assert resident_kib < 100 * 1024
