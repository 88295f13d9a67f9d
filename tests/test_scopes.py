"""The places where a scope can keep its secrets, other than its own files."""

import contextlib
import os
import signal
import subprocess

import pytest

from harness.support import install
from signing_in import OAUTH, options, principal

OTHER_KEY = "YW5vdGhlci1rZXktZm9yLXRoZS10ZXN0cw=="


def keys(host, scope):
    return [entry["key"] for entry in host.json("secrets", "list-secrets", scope)]


def mounts_and_rotates(host, server, flat, reference, rotate):
    mount = host.mount(flat, config={flat.key_setting: reference})
    (mount / "before").write_bytes(b"1")
    rotate()
    server.set_keys(flat.account, OTHER_KEY)
    (mount / "after").write_bytes(b"2")
    server.set_keys(flat.account, flat.account.key)
    assert flat.files() == {"before": b"1", "after": b"2"}


def is_read_only(host, scope, key):
    commands = [["put-secret", scope, key], ["delete-secret", scope, key]]
    return all("read-only" in host.run("secrets", *command, stdin="x", status=1).stderr for command in commands)


def test_a_key_vault(host, server, flat):
    secrets = {f"other-{number}": "x" for number in range(30)} | {"Storage-Key": flat.account.key}
    server.control("vault", secrets)
    create = ["secrets", "create-scope", "vault", "--key-vault", server.tls_url]
    signed_in = principal(host, server, role="none")
    assert "Key Vault Secrets User" in host.run(*create, *options(signed_in), status=1).stderr
    assert "--auth azure-cli" in host.run(*create, status=1).stderr
    assert "another scope" in host.run(*create, *options(signed_in | {f"{OAUTH}.client.secret": "x"}), status=1).stderr
    host.run(*create, *options(principal(host, server)))

    assert keys(host, "vault") == sorted(secrets)
    assert is_read_only(host, "vault", "storage-key")
    assert "no such secret" in host.run("secrets", "get-secret", "vault", "absent", status=1).stderr
    rotate = lambda: server.control("vault", {"storage-key": OTHER_KEY})  # noqa: E731
    mounts_and_rotates(host, server, flat, "{{secrets/vault/storage-key}}", rotate)


def test_a_folder_as_kubernetes_keeps_it(host, server, flat, scratch):
    folder = scratch / "secrets"
    for version, value in [("..1", flat.account.key), ("..2", OTHER_KEY)]:
        (folder / version).mkdir(parents=True)
        (folder / version / "STORAGE_KEY").write_text(value + "\n")
    (folder / "..data").symlink_to("..1")
    (folder / "..next").symlink_to("..2")
    (folder / "STORAGE_KEY").symlink_to("..data/STORAGE_KEY")
    assert "cannot read" in host.run("secrets", "create-scope", "pod", "--folder", folder / "absent", status=1).stderr
    host.run("secrets", "create-scope", "pod", "--folder", folder)

    assert keys(host, "pod") == ["STORAGE_KEY"]
    assert is_read_only(host, "pod", "storage_key")
    rotate = lambda: (folder / "..next").replace(folder / "..data")  # noqa: E731
    mounts_and_rotates(host, server, flat, "{{secrets/pod/STORAGE_KEY}}", rotate)
    host.run("secrets", "delete-scope", "pod")
    assert (folder / "STORAGE_KEY").exists()


@pytest.fixture
def session_bus(scratch):
    """The address of a bus of the test's own, with an unlocked GNOME Keyring on it."""
    install("need_packages dbus-run-session:dbus-daemon dbus-send:dbus-bin gnome-keyring-daemon:gnome-keyring")
    script = """printf password | gnome-keyring-daemon --foreground --unlock --components=secrets >&2 &
        until dbus-send --session --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.GetNameOwner \
            string:org.freedesktop.secrets >/dev/null 2>&1; do sleep 0.05; done
        echo "$DBUS_SESSION_BUS_ADDRESS"; wait"""
    (home := scratch / "desktop").mkdir(0o700)
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_RUNTIME_DIR": str(home)}
    command = ["dbus-run-session", "sh", "-c", script]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True) as session:
        try:
            yield session.stdout.readline().strip()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(session.pid, signal.SIGKILL)


def test_the_desktop_keyring(session_bus, new_host, server, flat, scratch):
    host, create = new_host(), ["secrets", "create-scope", "desk", "--secret-service"]
    no_session = {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={scratch}/absent"}
    assert "desktop session" in host.run(*create, env=no_session, status=1).stderr
    host.env["DBUS_SESSION_BUS_ADDRESS"] = session_bus
    host.start().run(*create)
    host.run("secrets", "put-secret", "desk", "key", stdin=flat.account.key)

    assert keys(host, "desk") == ["key"]
    assert not any(flat.account.key.encode() in path.read_bytes() for path in host.home.rglob("*") if path.is_file())
    rotate = lambda: host.run("secrets", "put-secret", "desk", "key", stdin=OTHER_KEY)  # noqa: E731
    mounts_and_rotates(host, server, flat, "{{secrets/desk/key}}", rotate)
    host.run("secrets", "delete-scope", "desk")
    host.run(*create)
    assert keys(host, "desk") == []
