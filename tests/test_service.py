"""lakemount under systemd, and as a Debian package."""

import os
import re
import shlex
import socket
import subprocess

import pytest

from harness import eventually, sh
from harness.support import LAKEMOUNT, REPOSITORY, TOOLS, install

UNITS = [REPOSITORY / "packaging" / kind / "lakemount.service" for kind in ("system", "user")]


def command_of(unit, key):
    program, *words = shlex.split(re.search(rf"^{key}=(.*)$", unit.read_text(), re.MULTILINE)[1])
    assert program == "/usr/bin/lakemount"
    return words


@pytest.mark.parametrize("unit", UNITS, ids=["system", "user"])
def test_a_units_commands_report_readiness_reload_and_drain(host, server, flat, unit):
    """The test stands in for systemd: it listens for notifications, and its socket is the journal."""
    mount = host.mount(flat, "--write-back")
    host.stop()
    manager, (journal, stream) = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), socket.socketpair()
    with manager, journal, stream:
        manager.bind(str(host.folder / "notify"))
        identity = os.fstat(stream.fileno())
        told = {"NOTIFY_SOCKET": manager.getsockname(), "JOURNAL_STREAM": f"{identity.st_dev}:{identity.st_ino}"}
        server.fail("stall")
        host.process = subprocess.Popen(
            host.command(*command_of(unit, "ExecStart")), env=host.env | told, stderr=stream
        )
        assert eventually(server.in_flight)
        with pytest.raises(BlockingIOError):
            manager.recv(100, socket.MSG_DONTWAIT)
        server.heal()
        assert manager.recv(100) == b"READY=1" and mount.path.is_mount()
        assert journal.recv(100).startswith(b"<6>lakemount")

        table = host.home / "mounts.toml"
        table.write_text(table.read_text() + f'[[mount]]\npath = "/mnt/new"\nsource = "file://{host.folder}/user"\n')
        host.run(*command_of(unit, "ExecReload"))
        assert (host.root / "mnt/new").is_mount()

        server.fail("stall", writes=True)
        (mount / "f").write_bytes(b"unsent")
        host.process.terminate()
        assert manager.recv(100).startswith(b"STOPPING=1") and flat.get("f") is None
        server.heal()
        assert host.process.wait() == 0 and flat.get("f") == b"unsent"


def test_a_container_sees_mounts_come_and_come_back(namespace, new_host, flat):
    """A container is a mount namespace with /mnt as a slave of the host's, and processes that it numbers itself."""
    flat.put("f", b"data")
    namespace.sh("mount --bind /mnt /mnt; mount --make-rshared /mnt")
    host = new_host(namespace).start()
    enter = ["unshare", "--mount", "--propagation=slave", "--pid", "--fork", "--kill-child"]
    become = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*namespace.enter, *enter, *become, "sh"], bufsize=1, **pipes) as container:

        def inside(script):
            container.stdin.write(f"{script}; echo\n")
            return container.stdout.readline().strip()

        assert inside("ls /mnt") == ""
        host.mount(flat, "--access", "everyone")
        assert inside("cat /mnt/data/f") == "data"
        host.restart(crash=True)
        assert inside("cp /mnt/data/f /mnt/data/g; cat /mnt/data/g") == "data" and flat.get("g") == b"data"


def test_every_command_has_a_man_page_and_completes(new_host, scratch):
    host = new_host()
    host.run("man-pages", scratch)
    commands = set(re.findall(r"^  ([a-z][a-z-]+) ", host.run("--help").stdout, re.MULTILINE)) - {"help"}
    assert len(commands) > 15 and all((scratch / f"lakemount-{name}.1").exists() for name in commands)
    (scratch / "completions").write_text(host.run("completions", "bash").stdout)
    press_tab = "COMP_WORDS=(lakemount doctor --w) COMP_CWORD=2; _lakemount lakemount --w doctor; echo $COMPREPLY"
    assert sh(f"source completions; {press_tab}", scratch) == "--write\n"


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_package_installs_keeps_updatedb_out_and_leaves_data_behind(namespace, new_host, scratch, server, flat):
    install("need_packages systemd-analyze:systemd man:man-db dpkg-shlibdeps:dpkg-dev")
    # It is only fetched: installing it would index this machine.
    install('mkdir -p "$LAKEMOUNT_TOOLS/debs"; cd "$LAKEMOUNT_TOOLS/debs"; once plocate any apt-get download plocate')
    package = sh(f"DPKG_DEB_COMPRESSOR_TYPE=none scripts/package {LAKEMOUNT} {scratch}", REPOSITORY).strip()
    sh(f"mkdir -p {namespace.root}/var/lib; cp -a /var/lib/dpkg {namespace.root}/var/lib", scratch)
    namespace.sh(f"""
        for top in usr etc; do
            mkdir -p /run/upper/$top /run/work/$top
            mount -t overlay -o lowerdir=/$top,upperdir=/run/upper/$top,workdir=/run/work/$top overlay /$top
        done
        mkdir -p /var/log /var/cache/man
        dpkg --force-not-root --path-include='*' --no-triggers --install {package}
        test -L /etc/systemd/system/multi-user.target.wants/lakemount.service
    """)
    verify = "XDG_RUNTIME_DIR=/run systemd-analyze verify"
    assert namespace.sh(f"{verify} lakemount.service 2>&1; {verify} --user lakemount.service 2>&1") == ""
    assert "--write-back" in namespace.sh("LC_ALL=C man lakemount-mount")

    # plocate comes second, so its settings reach the package by a trigger. It is left unconfigured, and so idle.
    namespace.sh(f"""
        dpkg --no-triggers --unpack {TOOLS}/debs/plocate_*.deb
        mv /etc/updatedb.conf.dpkg-new /etc/updatedb.conf
        cp /etc/updatedb.conf /tmp/as-shipped
        dpkg --triggers-only lakemount
    """)
    flat.put("d/f", b"data")
    host = new_host(namespace).start()
    host.mount(flat)

    def listings(options):
        with server.traffic() as traffic:
            namespace.sh(f"updatedb.plocate -l0 -U /mnt -o /tmp/index --prunepaths '' --prune-bind-mounts no {options}")
        return traffic.requests.get("ListBlobs", 0)

    assert listings("") == 0 and listings("--prunefs ''") > 0
    assert "updatedb" not in host.run("doctor").stdout
    namespace.sh("""
        mkdir -p /var/lib/lakemount/journal /var/cache/lakemount
        dpkg --no-triggers --purge lakemount
        test ! -e /usr/bin/lakemount -a ! -e /var/cache/lakemount -a -d /var/lib/lakemount/journal
        cmp /etc/updatedb.conf /tmp/as-shipped
    """)
    assert "PRUNEFS" in host.run("doctor").stdout
