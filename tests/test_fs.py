"""`lakemount fs` on mounts, local paths and URLs."""

import json
import os
import pty
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
from azure.storage.blob import ContentSettings
from azure.storage.filedatalake import generate_directory_sas

from harness import MIB, eventually, noise, seeded, tree

FILES = {"a": b"one", "empty": b"", "d/b c": noise(70_000), "d/e/Año %41": b"deep", "d/big": noise(9 * MIB + 1)}
COMMIT = "_delta_log/00000000000000000000.json"


def write_tree(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def with_key(container):
    return ["--endpoint", container.endpoint, "--config", f"{container.key_setting}={container.account.key}"]


def refusal(host, *args):
    return host.run("fs", *args, status=1).stderr


@pytest.mark.parametrize("store", ["flat", "lake", "container"], indirect=True)
def test_a_tree_goes_up_across_and_down_with_no_daemon(new_host, store, scratch):
    host, url, key = new_host(), store.source, with_key(store)
    local = write_tree(scratch / "in", FILES)
    (local / "d/void").mkdir()
    (local / "link").symlink_to("a")
    (local / "a").chmod(0o700)
    assert host.json("fs", "cp", "-r", local, url + "x", *key)["files"] == len(FILES) + 1
    assert store.files() == under("x", FILES | {"link": b"a"})
    assert host.run("fs", "ls", url + "x/d", *key).stdout.splitlines() == ["b c", "big", "e/", "void/"]
    [deep] = host.json("fs", "ls", url + "x/d/e/", *key)
    assert host.run("fs", "cat", deep["path"], url + "x/a", *key).stdout == "deepone"

    host.run("fs", "cp", "-r", url + "x", url + "y", *key)
    host.run("fs", "mv", "-r", url + "y", url + "new/z", *key)
    host.run("fs", "rm", "-r", url + "x", *key)
    assert store.files() == under("new/z", FILES | {"link": b"a"}) and not store.names("x") + store.names("y")
    host.run("fs", "mv", "-r", url + "new/z", scratch / "out/deeper", *key)
    out = scratch / "out/deeper"
    assert tree(out) == tree(local) and os.readlink(out / "link") == "a" and (out / "d/void").is_dir()
    for name in ("a", "d/big"):
        old, new = (local / name).stat(), (out / name).stat()
        assert (new.st_mode, new.st_mtime_ns) == (old.st_mode, old.st_mtime_ns)
    assert set(store.names()) <= {"new"} and not host.pids()


def test_mounts_see_each_change_at_once_and_unsent_work_is_seen(host, store, mode, scratch, server):
    mount = host.mount(store, "--freshness", "1h", *mode)
    other = host.mount(store, "--freshness", "1h", name="other")

    def shows(files):
        assert tree(mount.path) == files and tree(other.path) == files

    shows({})
    host.run("fs", "cp", "-r", write_tree(scratch / "in", {"f": b"1", "d/g": b"2"}), "dbfs:/mnt/data/x")
    shows({"x/f": b"1", "x/d/g": b"2"})
    host.run("fs", "cp", scratch / "in/d/g", store.source + "x/f", *with_key(store))
    shows({"x/f": b"2", "x/d/g": b"2"})
    host.run("fs", "mv", "-r", "/mnt/data/x", mount / "y")
    shows({"y/f": b"2", "y/d/g": b"2"})
    server.model(write_ms=100)
    (mount / "y/late").write_bytes(b"3")
    host.run("fs", "cp", "-r", "/mnt/data/y", scratch / "out")
    assert tree(scratch / "out") == {"f": b"2", "d/g": b"2", "late": b"3"}
    server.heal()
    host.run("fs", "rm", "-r", "/mnt/other/y")
    host.run("fs", "mkdir", "/mnt/data/p/q")
    shows({})
    assert (other / "p/q").is_dir()


def test_a_copy_within_a_container_stays_on_the_server(host, store, server):
    settings = ContentSettings(content_type="text/csv")
    store.put("in/f", noise(5 * MIB), content_settings=settings, metadata={"team": "x"})
    store.put("out/keep", b"")
    host.mount(store, name="in", folder="in")
    host.mount(store, name="out", folder="out")
    with server.traffic() as traffic:
        host.run("fs", "cp", "/mnt/in/f", "/mnt/out")
        host.run("fs", "mv", "/mnt/in/f", "/mnt/out/g")
    assert traffic.bytes_down + traffic.bytes_up < 100_000
    assert store.files() == {"out/f": noise(5 * MIB), "out/g": noise(5 * MIB), "out/keep": b""}
    host.run("fs", "cp", host.home / "tree.json", "/mnt/out/f")
    for name in ("out/f", "out/g"):
        kept = store.properties(name)
        assert (kept.content_settings.content_type, kept.metadata["team"]) == ("text/csv", "x")


def test_wildcards_match_on_every_kind_of_path(host, flat, scratch):
    wanted = {f"year={y}/month={m}/p.parquet": f"{y}{m}".encode() for y in (1, 2) for m in (1, 2)}
    files = wanted | {"year=1/month=1/p.crc": b"", "year=1/month=1/.h.parquet": b"", "x/month=1/p.parquet": b""}
    flat.put_all(under("taxi", files) | {"a[1]": b"literal", "a1": b"matched"})
    host.mount(flat)
    tops = [("/mnt/data/taxi", []), (flat.source + "taxi", with_key(flat)), (write_tree(scratch / "in", files), [])]
    for number, (top, key) in enumerate(tops):
        pattern = f"{top}/year=*/month=[12]/*.parquet"
        assert [entry["name"] for entry in host.json("fs", "ls", pattern, *key)] == list(wanted)
        assert host.run("fs", "cat", pattern, *key).stdout == "11122122"
        host.run("fs", "cp", pattern, scratch / str(number), *key)
        assert tree(scratch / str(number)) == wanted
        assert "nothing matches" in refusal(host, "rm", f"{top}/year=*/*.csv", *key)
    assert host.run("fs", "cat", "/mnt/data/a[1]").stdout == "literal"
    host.run("fs", "mv", "/mnt/data/taxi/year=?/*/*.parquet", "/mnt/data/moved")
    host.run("fs", "rm", "/mnt/data/taxi/*/*/*.crc")
    assert flat.files("moved") == under("moved", wanted)
    assert set(flat.files("taxi")) == {"taxi/x/month=1/p.parquet", "taxi/year=1/month=1/.h.parquet"}


def test_a_large_tree_is_copied_whole_through_faults_and_short_pages(new_host, store, server, scratch):
    sizes = {f"t/wide/f{n:04}": n % 7 for n in range(700)} | {f"t/d{n % 9}/e{n % 4}/f{n}": 1 for n in range(60)}
    server.seed(store, sizes)
    server.model(page_size=130, empty_page=0.1, lost_reply=0.005, busy=0.005)
    host = new_host()
    host.run("fs", "mv", "-r", store.source + "t", scratch / "t", *with_key(store))
    assert {f"t/{name}": len(data) for name, data in tree(scratch / "t").items()} == sizes and store.names() == []
    host.run("fs", "mv", "-r", scratch / "t", store.source + "t", *with_key(store))
    assert store.sizes() == sizes and not (scratch / "t").exists()


def test_a_huge_file_with_an_odd_end_comes_down_whole(new_host, flat, server, scratch):
    size = 70 * MIB + 123
    server.seed(flat, {"huge": size})
    new_host().run("fs", "cp", flat.source + "huge", scratch, *with_key(flat))
    assert (scratch / "huge").read_bytes() == seeded("huge", 0, size)


def test_a_broken_copy_lists_what_failed_and_resumes(new_host, flat, server, scratch):
    host, key, files = new_host(), with_key(flat), {f"f{n}": b"old" for n in range(5)} | {"_SUCCESS": b""}
    up = ["fs", "cp", "-r", "--skip-existing", write_tree(scratch / "in", files), flat.source + "x", *key]
    server.fail({"error": {"status": 409, "code": "LeaseIdMissing"}}, operation="PutBlob", path="f3")
    broken = host.run(*up, "--json", status=1)
    assert [failure["path"].rpartition("/")[2] for failure in json.loads(broken.stdout)["failed"]] == ["_SUCCESS", "f3"]
    assert "in/f3: " in broken.stderr and len(flat.files()) == 4

    def counts(*command):
        report = host.json(*command)
        return report["files"], report["skipped"]

    assert counts(*up) == (2, 4)
    (scratch / "in/f1").write_bytes(b"new")
    assert counts(*up) == (1, 5)
    for target in (scratch / "out", flat.source + "y"):
        again = ["fs", "cp", "-r", "--skip-existing", flat.source + "x", target, *key]
        assert counts(*again) == (6, 0)
        # The same size and recorded time, so that only the version tells.
        flat.put("x/f2", b"NEW", metadata=flat.properties("x/f2").metadata | {"lakemount_commit": "0"})
        assert counts(*again) == (1, 5)
    assert tree(scratch / "out")["f2"] == flat.get("y/f2") == b"NEW"


def test_a_url_takes_a_location_or_a_narrow_sas(host, lake, scratch):
    lake.put("in/sub/f", b"data")
    assert "no credential" in refusal(host, "ls", lake.source + "in", "--endpoint", lake.endpoint)
    expiry = lake.properties("in/sub/f").last_modified + timedelta(hours=1)
    sas = generate_directory_sas(lake.account.name, lake.name, "in/sub", lake.account.key, "rl", expiry)
    assert host.run("fs", "ls", f"{lake.source}in/sub?{sas}", "--endpoint", lake.endpoint).stdout == "f\n"
    assert "read-only" in refusal(host, "rm", f"{lake.source}in/sub/f?{sas}", "--endpoint", lake.endpoint)
    host.run("locations", "add", "raw", lake.source + "in", *with_key(lake))
    host.run("fs", "cp", lake.source + "in/sub/f", lake.source + "in/g")
    assert lake.get("in/g") == b"data"


def test_bad_input_is_refused_with_the_reason_and_changes_nothing(host, flat, scratch):
    files = {"d/f": b"1", "d/d/f": b"2", "e/f": b"3", "src/f": b"4", f"t/{COMMIT}": b"5"}
    flat.put_all(files)
    host.mount(flat, name="a/data")
    host.mount(flat, "--read-only", name="twin", folder="src")
    host.run("volumes", "create", "c.s.v")
    (host.root / "Volumes/c/s/v/f").write_bytes(b"6")
    (scratch / "alias").symlink_to(host.root)
    data, key, local = "/mnt/a/data", with_key(flat), write_tree(scratch / "local", {"f": b"7"})
    cases = [
        (["cp", "-r", f"{data}/d", f"{data}/d/inner"], "into itself"),
        (["cp", "-r", f"{data}/d", f"{flat.source}d/inner", *key], "into itself"),
        (["mv", "-r", local, local / "inner"], "into itself"),
        (["cp", "-r", "/mnt/a", f"{data}/x"], "into itself"),
        (["mv", f"{data}/d/f", f"{flat.source}d/", *key], "the same"),
        (["mv", "-r", f"{data}/d/d", f"{data}/d/d/."], "the same"),
        (["mv", "-r", f"{data}/d", data], "itself part of this copy"),
        (["mv", f"{data}/d/f", f"{data}/e/f", scratch / "both"], "itself part of this copy"),
        *[([verb, f"{data}/d", scratch / "x"], "add -r") for verb in ("cp", "mv")],
        (["rm", f"{data}/e/f", f"{data}/d"], "add -r"),
        (["cat", f"{data}/d"], "not a file"),
        (["cp", f"{data}/*.csv", scratch], "nothing matches"),
        (["ls", f"{data}/**/f"], "within one name"),
        (["rm", "-r", ""], "is empty"),
        (["rm", f"{data}/absent"], "No such file"),
        (["cp", local / "f", "/mnt/typo/f"], "in no mount"),
        (["mkdir", "/Volumes/c/s/typo"], "in no mount"),
        (["mkdir", f"{data}/d/f"], "not a folder"),
        (["cp", local / "f", f"{data}/d/f/g"], "Not a directory"),
        (["rm", "/mnt/twin/f"], "read-only"),
        (["cp", local / "f", f"{data}/t/{COMMIT}"], "never written again"),
        (["mv", local / "f", f"{flat.source}t/{COMMIT}", *key], "never written again"),
        (["rm", "-r", f"{data}/src"], "holds the source of /mnt/twin"),
        (["rm", "-r", flat.source, *key], "holds the source of"),
        (["ls", data, *key], "are for URLs"),
    ]
    tops = [
        "dbfs:/",
        "/mnt",
        "/mnt/a",
        "/mnt/*",
        f"dbfs:{data}/",
        "/Volumes/c",
        "/Volumes/C/s/v",
        scratch / "alias/mnt",
    ]
    cases += [(["rm", "-r", top], "at or above a mount") for top in [*tops, host.folder]]
    cases += [(["mv", "-r", top, scratch / "x"], "at or above a mount") for top in tops]
    for command, reason in cases:
        assert reason in refusal(host, *command), command
    assert flat.files() == files and tree(host.root / "Volumes") == {"c/s/v/f": b"6"} and tree(local) == {"f": b"7"}
    assert not (scratch / "x").exists() and not (scratch / "both").exists()


def test_a_mount_that_is_down_does_not_pass_for_an_empty_folder(host, flat, server, scratch):
    host.mount(flat)
    server.set_keys(flat.account, "b3RoZXI=")
    host.restart()
    for command in (["ls", "/mnt/data"], ["cp", "-r", "/mnt", scratch / "x"], ["rm", "-r", "/mnt/data/x"]):
        assert "/mnt/data is down" in refusal(host, *command)


def start(host, *args, **streams):
    return subprocess.Popen(host.command("fs", *args), env=host.env, **({"stderr": subprocess.PIPE} | streams))


@pytest.mark.parametrize("direction", ["up", "down"])
def test_mv_deletes_only_what_it_has_copied(new_host, flat, server, scratch, direction):
    host, files, local = new_host(), {"d/same": b"1", "d/changed": b"2", "slow": b"3"}, scratch / "local"
    ends = [local, flat.source + "x"]
    if direction == "up":
        write_tree(local, files)
    else:
        flat.put_all(under("x", files))
        ends.reverse()
    server.fail("stall", operation="PutBlob" if direction == "up" else "GetBlob", path="slow")
    move = start(host, "mv", "-r", *ends, *with_key(flat), stdout=subprocess.DEVNULL)
    assert eventually(lambda: server.faults_left() == 0 and flat.get("x/d/changed") and (local / "d/changed").exists())
    meanwhile = {"d/changed": b"changed", "d/new": b"new"}
    write_tree(local, meanwhile) if direction == "up" else flat.put_all(under("x", meanwhile))
    server.heal()
    assert b"d/changed" in move.communicate()[1] and move.returncode == 1
    here, there = (meanwhile, files) if direction == "up" else (files, meanwhile)
    assert tree(local) == here and flat.files() == under("x", there)


def test_a_copy_does_not_overwrite_a_change_made_meanwhile(new_host, flat, server, scratch):
    flat.put("f", b"old")
    server.fail("stall", operation="PutBlob")
    copy = start(new_host(), "cp", write_tree(scratch, {"f": b"ours"}) / "f", flat.source, *with_key(flat))
    assert eventually(lambda: server.faults_left() == 0)
    flat.put("f", b"theirs")
    server.heal()
    assert b"another client" in copy.communicate()[1] and flat.get("f") == b"theirs"


def test_no_name_leads_out_of_the_target_or_reaches_the_terminal_raw(new_host, flat, server, scratch):
    host, key, target = new_host(), with_key(flat), scratch / "a/b/out"
    odd = ["x/../up", "x/../../up", "x/d/../../../up", "x//root", "x/./dot", "x/bell\x07\x1b[2J"]
    server.seed(flat, dict.fromkeys(odd, 1) | {"x/good": 0, "x/marked/": 0, "x/both": 1, "x/both/f": 0})
    (scratch / "outside").mkdir()
    flat.put("x/link", bytes(scratch / "outside"), metadata={"is_symlink": "true"})
    said = [host.run("fs", "cp", "-r", flat.source + "x", target, *key, status=1)]
    flat.delete("x/link")
    flat.put("x/link/planted", b"!")
    said += [host.run("fs", "cp", "-r", flat.source + "x", target, *key, status=1)]
    assert tree(scratch / "a") == {"b/out/good": b"", "b/out/both/f": b""} and (target / "marked").is_dir()
    assert all(f"{name}: " in said[1].stderr for name in [*odd[:5], "x/both", "x/link/planted"])
    flat.put("up", b"bystander")
    said += [
        host.run("fs", "ls", "-rl", flat.source + "x", *key),
        host.run("fs", "ls", flat.source, "-r", "--json", *key),
    ]
    said += [host.run("fs", "rm", "-r", flat.source + "x", *key, status=1)]
    assert "bell" in said[2].stdout and flat.get("up") == b"bystander" and flat.get("x/good") is None
    assert all(c.isprintable() or c == "\n" for done in said for c in done.stdout + done.stderr)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_ctrl_c_leaves_no_partial_file_and_a_terminal_shows_progress(
    new_host, flat, server, scratch, direction, exists
):
    local, new, old = scratch / "local", {"f": noise(13 * MIB)}, {"f": b"old"} if exists else {}
    here, there = (new, old) if direction == "up" else (old, new)
    local.mkdir()
    write_tree(local, here)
    flat.put_all(there)
    ends = [local / "f", flat.source + "f"][:: 1 if direction == "up" else -1]
    server.fail("stall", operation="PutBlock" if direction == "up" else "GetBlob", skip=2, times=100)
    host, (terminal, its_end), shown = new_host(), pty.openpty(), b""
    host.env["TERM"] = "xterm"
    move = start(host, "mv", *ends, *with_key(flat), stderr=its_end)
    while b"MiB/13.00 MiB" not in shown:
        shown += os.read(terminal, 4096)
    move.send_signal(signal.SIGINT)
    assert move.wait(10) == 1 and b"/s" in shown and b"left 0/1 files" in shown + os.read(terminal, 4096)
    os.close(terminal)
    os.close(its_end)
    server.heal()
    assert tree(local) == here and flat.files() == there


@pytest.mark.parametrize("access", ["owner", "group:root", "everyone"])
def test_a_copy_keeps_modes_whatever_the_mounts_default(host, flat, scratch, access):
    modes = {"a": 0o644, "b": 0o664, "c": 0o666, "d/f": 0o600, "d": 0o755}
    source = write_tree(scratch / "in", dict.fromkeys(["a", "b", "c", "d/f"], b"1"))
    for name, mode in modes.items():
        (source / name).chmod(mode)
    mount = host.mount(flat, "--access", access)
    host.run("fs", "cp", "-r", source, "/mnt/data/x")
    assert {name: (mount / "x" / name).stat().st_mode & 0o777 for name in modes} == modes


def test_markers_go_last_when_the_shell_names_them_too(new_host, flat, server, scratch):
    source = write_tree(scratch / "in", {"part-0": b"1", "_SUCCESS": b"", COMMIT: b"{}"})
    flat.put("x/old", b"")
    server.fail({"error": {"status": 409, "code": "LeaseIdMissing"}}, operation="PutBlob", path="part-0")
    new_host().run("fs", "cp", "-r", *source.iterdir(), flat.source + "x", *with_key(flat), status=1)
    assert flat.files() == {"x/old": b""}


def test_a_change_past_the_mount_leaves_working_directories_usable(host, flat, scratch):
    flat.put("d/e/f", b"1")
    mount = host.mount(flat)
    script = "import os; input(); print(os.getcwd())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=mount / "d/e", **pipes) as sitter:
        host.run("fs", "cp", "-r", write_tree(scratch / "in", {"new": b"2"}), "/mnt/data/d")
        assert sitter.communicate("\n")[0].strip() == str(mount / "d/e")
