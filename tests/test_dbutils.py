"""The Python package, called as notebooks call it."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import lakemount
from harness import MIB, eventually, noise, tree
from harness.support import REPOSITORY
from lakemount import ExecutionError, dbutils


@pytest.fixture(autouse=True)
def on_the_host(host):
    with mock.patch.dict(os.environ, host.env, clear=True):
        yield


def configs(container):
    return {container.key_setting: container.account.key, "lakemount.endpoint": container.endpoint}


def test_files_on_a_mount(host, store, mode, scratch, capsys):
    mount = host.mount(store, *mode)
    assert dbutils.fs.mkdirs("/mnt/data/a/b") is True and dbutils.fs.mkdirs(dir="dbfs:/mnt/data/a/b/") is True
    assert dbutils.fs.put("/mnt/data/a/f", "Año") is True
    with pytest.raises(FileExistsError, match="FileAlreadyExistsException"):
        dbutils.fs.put("/mnt/data/a/f", "lost")
    assert dbutils.fs.put(file="/dbfs/mnt/data/a/f", contents="Años", overwrite=True)
    assert (dbutils.fs.head("mnt/data/a/f"), dbutils.fs.head("/mnt/data/a/f", maxBytes=2)) == ("Años", "A\ufffd")
    assert capsys.readouterr().out == "Wrote 4 bytes.\nWrote 5 bytes.\n[Truncated to first 2 bytes]\n"

    folder, file = dbutils.fs.ls("/mnt/data/a")
    assert folder[:3] == ("dbfs:/mnt/data/a/b/", "b/", 0) and folder.isDir() and file.isFile()
    milliseconds = (mount / "a/f").stat().st_mtime_ns // 10**6
    assert repr(file) == f"FileInfo(path='dbfs:/mnt/data/a/f', name='f', size=5, modificationTime={milliseconds})"
    assert dbutils.fs.ls(file.path) == [file]

    for call in (dbutils.fs.cp, dbutils.fs.mv):
        with pytest.raises(ExecutionError, match="recurse=True"):
            call("/mnt/data/a", "/mnt/data/c")
    os.utime(mount / "a/f", (0, 0))
    assert dbutils.fs.cp("/mnt/data/a", "/mnt/data/c", True) and (mount / "c/f").stat().st_mtime > 0
    assert dbutils.fs.mv(from_="/mnt/data/c", to=f"file:{scratch}/c", recurse=True)
    assert tree(scratch / "c") == {"f": "Años".encode()} and (scratch / "c/b").is_dir()
    with pytest.raises(ExecutionError, match="recurse=True"):
        dbutils.fs.rm("/mnt/data/a")
    for top in ("/mnt", "/", "/mnt/data"):
        with pytest.raises(ExecutionError, match="at or above a mount"):
            dbutils.fs.rm(top, True)
    assert dbutils.fs.rm("/mnt/data/*", True) is False
    assert [dbutils.fs.rm("/mnt/data/a/b"), dbutils.fs.rm("/mnt/data/a", recurse=True)] == [True, True]
    assert dbutils.fs.rm("/mnt/data/a", True) is False and mount.settle().names() == []
    for call in (dbutils.fs.ls, dbutils.fs.head, lambda path: dbutils.fs.cp(path, "/tmp/x")):
        with pytest.raises(FileNotFoundError, match="java.io.FileNotFoundException"):
            call("/mnt/data/a")


def test_a_bare_path_is_in_the_dbfs_root(host):
    dbutils.fs.put("/FileStore/tables/<b>&\x1b.csv", "x")
    assert tree(host.root / "FileStore") == {"tables/<b>&\x1b.csv": b"x"}
    assert [entry.name for entry in dbutils.fs.ls("/")] == ["FileStore/", "Volumes/", "mnt/", "tmp/"]
    table = dbutils.fs.ls("dbfs:/FileStore/tables")._repr_html_()
    assert "<th>modificationTime</th>" in table and r"<td>&lt;b&gt;&amp;\x1b.csv</td>" in table and "<b>" not in table
    with pytest.raises(ExecutionError, match="in no mount"):
        dbutils.fs.put("/mnt/typo/f", "x")
    with pytest.raises(ExecutionError, match="wrong type"):
        dbutils.fs.put("/tmp/f", 1)


def test_mounts_in_both_spellings(host, flat, lake, capsys):
    lake.put("f", b"lake")
    dbutils.fs.mkdirs("/mnt/a")
    assert dbutils.fs.mount(flat.source, "/mnt/a/", extra_configs=configs(flat)) is True
    assert dbutils.fs.mount(source=flat.source, mountPoint="/mnt/b", extraConfigs=configs(flat))
    with pytest.raises(ExecutionError, match="Directory already mounted: /mnt/a"):
        dbutils.fs.mount(source=flat.source, mount_point="/mnt/a", extra_configs=configs(flat))
    assert dbutils.fs.updateMount(lake.source, "/mnt/b", extra_configs=configs(lake) | {"lakemount.read-only": True})
    assert dbutils.fs.head("/mnt/b/f") == "lake"
    with pytest.raises(ExecutionError, match="read-only"):
        dbutils.fs.rm("/mnt/b/f")
    assert dbutils.fs.mounts() == [
        ("/", "DatabricksRoot", ""),
        ("/mnt/a", flat.source, ""),
        ("/mnt/b", lake.source, ""),
    ]
    assert dbutils.fs.unmount("/mnt/a") is True and dbutils.fs.refreshMounts() is True
    assert [mount.mountPoint for mount in dbutils.fs.mounts()] == ["/", "/mnt/b"]
    assert capsys.readouterr().out.endswith("/mnt/a has been unmounted.\nMounts successfully refreshed.\n")
    with pytest.raises(ExecutionError, match="Directory not mounted: /mnt/a"):
        dbutils.fs.unmount(mountPoint="/mnt/a")
    assert flat.account.key not in (host.home / "mounts.toml").read_text()


def test_secrets(host):
    host.secret("kv", "word", "pässword")
    assert dbutils.secrets.get(scope="kv", key="word") == "pässword"
    assert dbutils.secrets.getBytes("KV", "Word") == "pässword".encode()
    assert [secret.key for secret in dbutils.secrets.list("kv")] == ["word"]
    assert [scope.name for scope in dbutils.secrets.listScopes()] == ["kv"]
    for scope in ("kv", "absent"):
        with pytest.raises(ExecutionError, match=f"Secret does not exist with scope: {scope} and key: other"):
            dbutils.secrets.get(scope, "other")


def test_spark_conf_and_its_twin_agree(host):
    lines = dict(line.split("=", 1) for line in host.run("spark-conf").stdout.splitlines())
    assert lakemount.spark_conf() == host.json("spark-conf") == lines and f"dbfs://{host.root}" in lines.values()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_calls_share_a_connection_and_work_from_threads_and_forks(host, lake, server):
    host.run("locations", "add", "l", lake.source, *[f"--config={key}={value}" for key, value in configs(lake).items()])
    dbutils.fs.put(lake.source + "first", "x")
    with server.traffic() as traffic:
        assert dbutils.fs.head(lake.source + "first") == "x"
    assert traffic.total == 2
    names = [f"{lake.source}{number}" for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(dbutils.fs.put, names, names))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(dbutils.fs.head, names) == names
    assert len(dbutils.fs.ls(lake.source)) == 13


def test_an_interrupted_call_leaves_no_partial_file_and_the_next_call_works(host, flat, server, scratch):
    flat.put("big", noise(9 * MIB))
    host.mount(flat)
    (scratch / "out").mkdir()
    (scratch / "out/big").write_bytes(b"old")
    server.fail("stall", operation="GetBlob", skip=1, times=100)
    cell = f"""
from lakemount import dbutils
try:
    dbutils.fs.cp("/mnt/data/big", "file:{scratch}/out/big")
except KeyboardInterrupt:
    print([entry.name for entry in dbutils.fs.ls("file:{scratch}/out")])
"""
    python = subprocess.Popen([sys.executable, "-c", cell], cwd=REPOSITORY / "python", stdout=subprocess.PIPE)
    assert eventually(lambda: len(os.listdir(scratch / "out")) == 2)
    python.send_signal(signal.SIGINT)
    assert python.communicate(timeout=20)[0] == b"['big']\n" and tree(scratch / "out") == {"big": b"old"}
