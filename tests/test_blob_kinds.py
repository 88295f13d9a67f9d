"""Append, page, archived, leased, write-once and encoded blobs."""

import gzip
import os
from errno import EBUSY, EIO, EPERM

import pytest
from azure.storage.blob import ContentSettings

from harness import MIB, append, fails_with, noise, patch

flat_stores = pytest.mark.parametrize("store", ["container", "flat"], indirect=True)
CHANGES = {
    "append": lambda path: append(path, b"x"),
    "patch": lambda path: patch(path, 1, b"x"),
    "overwrite": lambda path: path.write_bytes(b"x"),
    "truncate": lambda path: os.truncate(path, 1),
    "rename": lambda path: path.rename(path.with_suffix(".renamed")),
    "unlink": lambda path: path.unlink(),
}


@pytest.mark.parametrize("store", ["container", "flat", "lake"], indirect=True)
def test_appending_to_an_append_blob_appends(host, store, mode):
    store.put("log", b"1", blob_type="AppendBlob")
    mount = host.mount(store, *mode)
    append(mount / "log", b"2")
    append(mount / "log", noise(9 * MIB))
    assert mount.settle().get("log") == (mount / "log").read_bytes() == b"12" + noise(9 * MIB)
    assert store.properties("log").blob_type == "AppendBlob"


@flat_stores
@pytest.mark.parametrize("blob_type", ["AppendBlob", "PageBlob"])
def test_any_other_write_works_or_fails_clearly_and_keeps_the_type(host, store, mode, scratch, blob_type):
    data = noise(1024)
    for name in CHANGES:
        store.put(f"{name}/f", data, blob_type=blob_type)
    mount = host.mount(store, *mode)
    for name, change in CHANGES.items():
        assert (mount / name / "f").read_bytes() == data
        (scratch / name).mkdir()
        (scratch / name / "f").write_bytes(data)
        try:
            change(mount / name / "f")
            host.run("sync", status=None)
            worked = not any(name in entry["path"] for entry in host.parked())
        except OSError as error:
            assert error.errno == EPERM, name
            worked = False
        if worked:
            change(scratch / name / "f")
        wanted = {f"{name}/{path.name}": path.read_bytes() for path in (scratch / name).iterdir()}
        assert store.files(f"{name}/") == wanted
    assert all(store.properties(name).blob_type == blob_type for name in store.sizes())


@flat_stores
def test_an_archived_blob_lists_and_fails_only_its_own_reads(host, store, mode):
    store.put_all({"archived": b"cold", "other": b"1"})
    store.blob("archived").set_standard_blob_tier("Archive")
    mount = host.mount(store, *mode)
    assert (mount / "archived").stat().st_size == 4
    with fails_with(EIO):
        (mount / "archived").read_bytes()
    assert "archive" in host.log().replace("/archived", "").lower()
    assert (mount / "other").read_bytes() == b"1"
    with mount.refuses(EIO, EPERM):
        (mount / "archived").rename(mount / "moved")
    assert store.sizes() == {"archived": 4, "other": 1}


def test_an_archived_blob_can_be_deleted(host, flat, mode):
    flat.put("f", b"cold")
    flat.blob("f").set_standard_blob_tier("Archive")
    mount = host.mount(flat, *mode)
    (mount / "f").unlink()
    assert mount.settle().names() == []


@pytest.mark.parametrize("guard", ["lease", "write_once"])
def test_a_guarded_blob_reads_and_refuses_every_change(server, host, store, mode, guard):
    for name in CHANGES:
        store.put(name, b"kept")
        if guard == "lease":
            store.blob(name).acquire_lease()
    server.configure(store, write_once=guard == "write_once")
    mount = host.mount(store, *mode)
    for name, change in CHANGES.items():
        assert (mount / name).read_bytes() == b"kept"
        with mount.refuses(EBUSY if guard == "lease" else EPERM):
            change(mount / name)
        assert store.get(name) == b"kept"


def test_a_write_once_container_takes_new_files(server, host, flat, mode):
    server.configure(flat, write_once=True)
    mount = host.mount(flat, *mode)
    (mount / "d").mkdir()
    files = {"d/small": b"1", "d/large": noise(20 * MIB)}
    for name, data in files.items():
        (mount / name).write_bytes(data)
    assert mount.settle().files() == files


@flat_stores
def test_a_gzip_encoded_blob_reads_as_stored(host, store):
    data = gzip.compress(b"row\n" * 10_000)
    store.put("f.gz", data, content_settings=ContentSettings(content_encoding="gzip"))
    assert (host.mount(store) / "f.gz").read_bytes() == data


def test_an_open_append_blob_goes_on_after_a_refused_removal(server, host, flat):
    flat.blob("log").upload_blob(b"one", blob_type="AppendBlob")
    mount = host.mount(flat)
    with open(mount / "log", "ab", buffering=0) as log:
        server.fail({"error": {"status": 412, "code": "LeaseIdMissing"}}, operation="DeleteBlob")
        with pytest.raises(OSError):
            (mount / "log").unlink()
        log.write(b"two")
    assert flat.get("log") == b"onetwo"
