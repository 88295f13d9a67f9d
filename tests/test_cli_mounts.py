"""`mount`, `update-mount`, `unmount` and `mounts`, with what people really paste."""

import errno
import json
import os
import pty
import signal
import subprocess
import tomllib
from datetime import timedelta

import pytest

from harness import fails_with

WRONG_KEY = "d3JvbmctTUFSS0VSLWtleQ=="


def table(host):
    return (host.home / "mounts.toml").read_text()


def mount(host, container, *options, source=None, point="/mnt/data", **run):
    return host.run("mount", source or container.source, point, "--endpoint", container.endpoint, *options, **run)


def key(container, value=None):
    return ["--config", f"{container.key_setting}={value or container.account.key}"]


def test_a_literal_key_moves_into_a_scope_and_leaves_with_its_last_mount(host, container):
    container.put("f", b"content")
    done = mount(host, container, *key(container))
    mount(host, container, *key(container), point="/mnt/again")
    assert (host.root / "mnt/data/f").read_bytes() == b"content"
    assert "{{secrets/lakemount/" in done.stderr and "{{secrets/lakemount/" in table(host)
    assert container.account.key not in table(host) + done.stdout + done.stderr + host.log()
    host.run("unmount", "/mnt/data")
    assert len(host.json("secrets", "list-secrets", "lakemount")) == 1
    host.run("unmount", "/mnt/again")
    assert host.json("secrets", "list-secrets", "lakemount") == []
    assert list((host.root / "mnt").iterdir()) == [] and container.get("f") == b"content"


def test_every_spelling_of_a_path_names_the_same_mount(host, flat):
    flat.put("sales/f", b"x")
    mount(host, flat, *key(flat), source=flat.source + "/sales/", point="dbfs:/mnt/acme//raw/")
    [listed] = host.json("mounts")
    assert (listed["mount_point"], listed["source"]) == ("/mnt/acme/raw", flat.source + "sales")
    assert (listed["state"], listed["local_path"]) == ("mounted", str(host.root / "mnt/acme/raw"))
    (host.folder / "link").symlink_to(host.root)
    for spelling in ("/mnt/acme/raw", "/dbfs/mnt/acme/raw", listed["local_path"], host.folder / "link/mnt/acme/raw"):
        host.run("wait", spelling, "--timeout", 5)
        assert "Directory already mounted: /mnt/acme/raw" in mount(host, flat, point=spelling, status=1).stderr
    assert "Already mounted" in mount(host, flat, "--if-not-exists", point="/mnt/acme/raw").stdout
    subprocess.run(host.command("unmount", "acme/raw"), cwd=host.root / "mnt", env=host.env, check=True)
    assert "Directory not mounted: /mnt/acme/raw" in host.run("unmount", "/mnt/acme/raw", status=1).stderr


def test_a_sas_url_from_the_portal_mounts_read_only_and_says_so(host, flat):
    flat.put("Q1 Sales/f", b"x")
    sas = flat.sas("rl")
    done = mount(host, flat, source=f"https://{flat.host}/{flat.name}/Q1%20Sales?{sas}")
    assert "read-only" in done.stdout and "sig=" not in done.stdout + done.stderr + table(host)
    assert (host.root / "mnt/data/f").read_bytes() == b"x"
    with fails_with(errno.EROFS):
        (host.root / "mnt/data/g").touch()


def test_a_mount_follows_the_rights_of_its_new_sas(host, flat):
    mounted = host.mount(flat, config={flat.sas_setting: host.secret("kv", "sas", flat.sas("rl"))})
    host.secret("kv", "sas", flat.sas())
    assert host.json("refresh-mounts")["changed"] == ["/mnt/data"]
    (mounted / "f").write_bytes(b"x")
    done = host.run("update-mount", flat.source, "/mnt/data", "--config", f"{flat.sas_setting}={flat.sas('rl')}")
    assert "read-only" in done.stdout
    with fails_with(errno.EROFS):
        (mounted / "f").unlink()


def test_credentials_as_pasted_all_work(host, flat):
    flat.put("f", b"x")
    sas, reference = flat.sas(), host.secret("kv", "key", flat.account.key + "\r\n")
    connection = f"DefaultEndpointsProtocol=https;AccountName={flat.account.name};AccountKey={flat.account.key}"
    files = [
        f"{flat.sas_setting}={sas}",
        f'\ufeff{flat.sas_setting} "?{sas}"\r\n',
        f"{flat.key_setting}={connection}",
        f"spark.hadoop.{flat.key_setting.replace('.blob.', '.dfs.')} {reference}\nlakemount.read_only true\n",
        json.dumps({flat.key_setting: reference, "lakemount.freshness": "5s", "lakemount.write-back": True}),
    ]
    for number, text in enumerate(files):
        mount(host, flat, "--config-file", "-", point=f"/mnt/{number}", stdin=text)
        assert (host.root / f"mnt/{number}/f").read_bytes() == b"x"
    *_, conf, as_json = host.json("mounts")
    assert conf["read_only"] and as_json["write_back"] and as_json["freshness_seconds"] == 5


def test_a_public_container_mounts_with_no_credential(host, azurite):
    public = azurite.new_container(public_access="container")
    public.put("f", b"x")
    assert "read-only" in mount(host, public).stdout
    assert (host.root / "mnt/data/f").read_bytes() == b"x"


def test_each_failure_has_its_own_message_and_changes_nothing(host, flat):
    before, sas = table(host), flat.sas()
    cases = {
        "key": (flat.source, key(flat, WRONG_KEY)),
        "container": (flat.source.replace(flat.name, "absent"), key(flat)),
        "expired on": (f"{flat.source}?{flat.sas(lasts=timedelta(days=-1))}", []),
        "quote the URL": (f"{flat.source}?{sas.split('&')[0]}", []),
        "credential": (flat.source, []),
        "create-scope absent": (flat.source, key(flat, "{{secrets/absent/key}}")),
        "{{secrets/SCOPE/KEY}}": (flat.source, key(flat, "{{secret/kv}}")),
        f"should be {flat.key_setting}": (flat.source, ["--config", f"fs.azure.account.key.{WRONG_KEY}.blob=x"]),
        "--auth azure-cli": (flat.source, ["--config", "fs.azure.account.auth.type=CustomAccessToken"]),
        '"taxi"': (flat.source + "taxi/year=*/a.parquet", key(flat)),
        "freshness is a time": (flat.source, [*key(flat), "--freshness", "soon"]),
        "no group": (flat.source, [*key(flat), "--access", "group:no-such-group"]),
        "inside itself": (f"file://{host.folder}", []),
    }
    for message, (source, options) in cases.items():
        error = mount(host, flat, *options, source=source, status=1).stderr
        assert message in error and WRONG_KEY not in error and "sig=" not in error, error
    error = host.run("mount", flat.source, "/mnt/data", *key(flat), "--endpoint", "http://127.0.0.1:9/x", status=1)
    assert "127.0.0.1:9" in error.stderr
    assert table(host) == before and host.json("mounts") == [] and list((host.root / "mnt").iterdir()) == []
    assert host.json("secrets", "list-secrets", "lakemount") == []


def test_bad_mount_points_are_refused(host, flat):
    host.mount(flat, name="a/b")
    mnt, before = host.root / "mnt", table(host)
    for folder in ("full", "other"):
        (mnt / folder).mkdir()
    (mnt / "full/f").touch()
    (mnt / "out").symlink_to(host.folder / "user")
    subprocess.run(["mount", "-t", "tmpfs", "occupant", mnt / "other"], check=True)
    cases = {
        "/mnt/a/../../etc": "`..`",
        "/data/x": "below /mnt",
        "/mnt": "below /mnt",
        "/mnt/a": "/mnt/a/b and /mnt/a",
        "/mnt/a/b/c": "/mnt/a/b and /mnt/a/b/c",
        "/mnt/full": "not empty",
        "/mnt/full/f": "is a file",
        "/mnt/out": "symlink",
        "/mnt/out/x": "symlink",
        "/mnt/other": "occupant (tmpfs)",
        "/Volume/Dev/bronze/files": "/Volumes/dev/bronze/files",
        "/Volumes/dev/bronze/files": "lakemount volumes",
        "/mnt/" + "x" * 256: "255",
    }
    for point, message in cases.items():
        assert message in mount(host, flat, *key(flat), point=point, status=1).stderr, point
    assert table(host) == before and list((host.folder / "user").iterdir()) == []


def test_update_mount_keeps_what_is_not_given_and_every_comment(host, flat, server):
    other = server.account().new_container()
    flat.put("f", b"first")
    other.put("f", b"other")
    mounted = host.mount(flat, "--read-only", "--freshness", "1h")
    (host.home / "mounts.toml").write_text(table(host).replace('"1h"', '"1h"  # rarely changes') + "# the end\n")
    assert (mounted / "f").read_bytes() == b"first"
    host.run("update-mount", other.source, "/mnt/data", "--freshness", "2h")
    assert (mounted / "f").read_bytes() == b"other"
    assert '"2h"  # rarely changes' in table(host) and "# the end" in table(host)
    assert tomllib.loads(table(host))["mount"][0]["read_only"] is True
    before = table(host)
    host.run("update-mount", flat.source, "/mnt/data", *key(flat, WRONG_KEY), status=1)
    assert table(host) == before and (mounted / "f").read_bytes() == b"other"
    host.run("update-mount", other.source, "/mnt/data", "--read-only=false")
    (mounted / "g").write_bytes(b"x")
    assert "Directory not mounted" in host.run("update-mount", flat.source, "/mnt/absent", status=1).stderr


def test_a_new_key_takes_effect_with_files_open(host, flat, server):
    second, third = "c2Vjb25kLWtleQ==", "dGhpcmQta2V5"
    mounted = host.mount(flat)
    with open(mounted / "f", "wb", buffering=0) as file:
        server.set_keys(flat.account, second)
        host.secret("test", flat.account.name, second)
        assert host.json("refresh-mounts")["changed"] == ["/mnt/data"]
        file.write(b"one")
        os.fsync(file.fileno())
        server.set_keys(flat.account, third)
        host.run("update-mount", flat.source, "/mnt/data", *key(flat, third))
        file.write(b"two")
    server.set_keys(flat.account, flat.account.key)
    assert flat.get("f") == b"onetwo"


def test_a_busy_unmount_names_the_holders(host, flat):
    flat.put("f", b"x")
    mounted = host.mount(flat)
    with open(mounted / "f"), subprocess.Popen(["cat"], cwd=mounted.path, stdin=subprocess.PIPE) as cat:
        error = host.run("unmount", "/mnt/data", status=1).stderr
        assert f"cat (pid {cat.pid})" in error and f"(pid {os.getpid()})" in error
        assert (mounted / "f").read_bytes() == b"x" and "/mnt/data" in table(host)
        host.run("unmount", "/mnt/data", "--force")
    assert host.mount_points() == []


@pytest.mark.parametrize("alike", [2, 6])
def test_commands_at_the_same_moment_lose_no_entry(host, flat, alike):
    words = ["--endpoint", flat.endpoint, *key(flat), "--if-not-exists"]
    commands = [host.command("mount", flat.source, f"/mnt/m{number // alike}", *words) for number in range(8 * alike)]
    assert {process.wait() for process in [subprocess.Popen(command, env=host.env) for command in commands]} == {0}
    assert len(tomllib.loads(table(host))["mount"]) == len(host.mount_points()) == 8


def test_the_demo_shows_real_commands_and_leaves_nothing(new_host):
    host = new_host()
    temporary = host.folder / "user"
    shown = host.run("demo", env={"TMPDIR": str(temporary)}).stdout
    assert all(text in shown for text in ("01.csv", "date,product", "through the mount", "added /mnt/weather"))
    assert list(temporary.iterdir()) == [] and not host.home.exists()

    terminal, line = pty.openpty()
    env = host.env | {"TMPDIR": str(temporary)}
    with subprocess.Popen(host.command("demo"), env=env, stdin=line, stdout=line) as demo:
        shown = b""
        while b"Ctrl-C" not in shown:
            shown += os.read(terminal, 1000)
        assert len(list(temporary.glob("*/dbfs/mnt/sales/2026/*.csv"))) == 3
        demo.send_signal(signal.SIGINT)
    os.close(terminal)
    os.close(line)
    assert demo.returncode == 0 and list(temporary.iterdir()) == []
