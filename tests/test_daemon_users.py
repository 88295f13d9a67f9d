"""The real /mnt, ordinary users, and who may do what. Each test has a mount namespace and a /dev/fuse of its own."""

import grp
import json
import pwd
import subprocess

import pytest

from harness.support import LAKEMOUNT

ALICE, BOB = pwd.getpwnam("daemon"), pwd.getpwnam("nobody")


def run_as(user, host, script, status=0):
    """Returns all that the script printed. `lakemount` is a copy, as the checkout may be closed to other users."""
    become = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
    command = [*host.namespace.enter, *become, "bash", "-euc", script]
    env = host.env | {"PATH": "/run/bin:/usr/bin:/bin"}
    done = subprocess.run(command, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode == 0) == (status == 0), f"{script}: {done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def own_fuse_device(namespace, mode):
    namespace.sh(f"mknod -m {mode} /run/fuse c 10 229; mount --bind /run/fuse /dev/fuse")


@pytest.fixture
def machine(new_host, namespace):
    namespace.sh(f"mkdir /run/bin; touch /run/bin/lakemount; mount --bind {LAKEMOUNT} /run/bin/lakemount")
    return new_host(namespace)


@pytest.fixture
def mount_command(flat):
    flat.put("f", b"content")
    config = f"{flat.key_setting}={flat.account.key}"
    return f"lakemount mount {flat.source} /mnt/data --endpoint {flat.endpoint} --config {config}"


def test_root_mounts_at_the_real_paths(machine, flat):
    machine.mount(flat)
    machine.namespace.sh("echo one > /mnt/data/f; echo two >> /dbfs/mnt/data/f; echo x > /dbfs/FileStore/local")
    assert flat.get("f") == b"one\ntwo\n"
    assert machine.namespace.sh("ls /dbfs").split() == ["FileStore", "Volumes", "mnt", "tmp"]
    machine.kill()
    machine.run("start")
    assert machine.namespace.sh("cat /mnt/data/f") == "one\ntwo\n"
    machine.run("unmount", "dbfs:/mnt/data")
    assert machine.namespace.sh("ls -A /mnt") == ""


def test_an_ordinary_user_mounts_under_their_home(machine, mount_command, flat):
    own_fuse_device(machine.namespace, 666)
    machine.namespace.sh(f"chown -R {ALICE.pw_uid} {machine.folder}")
    assert run_as(ALICE, machine, f"{mount_command} >&/dev/null; cat ~/dbfs/mnt/data/f") == "content"
    machine.kill()
    run_as(ALICE, machine, "lakemount start; echo new > ~/dbfs/mnt/data/g; lakemount volumes create a.b.c")
    run_as(ALICE, machine, "echo x > ~/dbfs/Volumes/a/b/c/f; lakemount stop")
    assert flat.get("g") == b"new\n"
    for bare in ("mnt/data", "Volumes/a/b/c", "Volumes/a"):
        assert "Permission denied" in run_as(ALICE, machine, f"touch ~/dbfs/{bare}/stray", status=1)
    run_as(ALICE, machine, "lakemount start; lakemount unmount ~/dbfs/mnt/data; test ! -e ~/dbfs/mnt/data")
    join = mount_command.replace("mount wasbs", "workspace join wasbs").replace(" /mnt/data", "ws")
    run_as(
        ALICE, machine, f"{join}; {mount_command}; cp ~/dbfs/mnt/data/f ~/dbfs/FileStore/; cat ~/dbfs/Volumes/a/b/c/f"
    )
    assert flat.get("ws/dbfs/FileStore/f") == b"content"
    assert "01.csv" in run_as(ALICE, machine, "lakemount demo; ! ls -d /tmp/lakemount-demo-*")


def test_a_closed_or_missing_fuse_device_is_named_with_its_fix(machine, mount_command):
    own_fuse_device(machine.namespace, 600)
    machine.namespace.sh(f"chown -R {ALICE.pw_uid} {machine.folder}")
    assert "may not open /dev/fuse" in run_as(ALICE, machine, mount_command, status=1)
    machine.namespace.sh("mount -t tmpfs empty /dev; mknod -m 666 /dev/null c 1 3")
    assert "/dev/fuse is missing; run `modprobe fuse`" in run_as(ALICE, machine, mount_command, status=1)
    assert "[[mount]]" not in (machine.home / "mounts.toml").read_text()


def test_without_the_immutable_flag_a_bare_mount_point_still_refuses_root(machine, flat):
    start = ["setpriv", "--bounding-set=-linux_immutable", LAKEMOUNT, "start"]
    subprocess.run([*machine.namespace.enter, *start], env=machine.env, check=True)
    machine.mount(flat)
    machine.namespace.sh("echo x > /mnt/data/f")
    machine.stop()
    assert "Read-only file system" in machine.namespace.sh("! touch /mnt/data/stray 2>&1")
    subprocess.run([*machine.namespace.enter, *start], env=machine.env, check=True)
    machine.run("unmount", "/mnt/data")
    assert machine.namespace.sh("ls -A /mnt") == "" and flat.get("f") == b"x\n"


def test_a_mount_is_open_only_as_far_as_access_says(machine, flat):
    flat.put("f", b"content")
    machine.start()
    machine.env["SUDO_UID"] = str(ALICE.pw_uid)
    machine.mount(flat, name="owner")
    del machine.env["SUDO_UID"]
    machine.mount(flat, name="root")
    machine.mount(flat, "--access", f"group:{grp.getgrgid(BOB.pw_gid).gr_name}", name="group")
    machine.mount(flat, "--access", "everyone", name="everyone")
    machine.restart()
    for user, granted in ((ALICE, {"owner", "everyone"}), (BOB, {"group", "everyone"})):
        for name in ("owner", "root", "group", "everyone"):
            for action in (f"cat /mnt/{name}/f", f"ls /dbfs/mnt/{name}/", f"echo > /mnt/{name}/{user.pw_name}"):
                run_as(user, machine, action, status=0 if name in granted else 1)


def test_a_second_user_gains_nothing_through_the_socket_the_cache_or_the_journal(machine, mount_command, flat, server):
    machine.home.mkdir(mode=0o755)
    machine.start().mount(flat, "--write-back")
    machine.run("volumes", "create", "a.b.c")
    machine.namespace.sh("cat /mnt/data/f; echo content > /Volumes/a/b/c/f; echo content > /dbfs/tmp/f")
    server.model(deny_writes=True)
    machine.namespace.sh("echo content > /mnt/data/unsent")
    machine.run("sync", status=1)
    [parked], before = machine.json("recover"), (machine.home / "mounts.toml").read_text()

    refused = ["stop", "refresh-mounts", "unmount /mnt/data", "mount file:///root /mnt/x", "volumes drop a.b.c"]
    refused += ["volumes purge a.b.c --yes", "workspace leave", "cache evict /mnt/data", "cache warm /mnt/data"]
    refused += ["sync /mnt/data", f"secrets get-secret test {flat.account.name}", "secrets create-scope x"]
    for command in refused:
        assert "permission denied" in run_as(BOB, machine, f"lakemount {command}", status=1).lower(), command
    for action in (f"discard {parked['id']}", f"retry {parked['id']}", f"save {parked['id']} /tmp/f"):
        run_as(BOB, machine, f"lakemount recover {action}", status=1)
    assert json.loads(run_as(BOB, machine, "lakemount recover --json")) == []
    assert "/mnt/data" in run_as(BOB, machine, "lakemount mounts")
    status = run_as(BOB, machine, "lakemount status --json")
    assert json.loads(status)["mounts"][-1]["health"] == "parked" and "unsent" not in status
    places = f"{machine.home} /dbfs/tmp /dbfs/FileStore /mnt /Volumes"
    within_reach = f"find {places} '(' -type f -readable -o ! -type s -writable ')' -print 2>/dev/null || true"
    assert run_as(BOB, machine, within_reach) == ""
    assert machine.json("recover") == [parked] and (machine.home / "mounts.toml").read_text() == before
