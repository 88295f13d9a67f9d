"""Promise 6: memory and disk stay within their budgets."""

import os
import random
import shutil
import stat
import time
from errno import EIO, ENOSPC, ENOTEMPTY, ESTALE

import pytest

from harness import GIB, KIB, MIB, fails_with, noise, seeded, sh


def write_seeded(descriptor, size):
    for at in range(0, size, MIB):
        assert os.write(descriptor, seeded("f", at, MIB)) == MIB


def disk_use(folder):
    return int(sh("du -sk . 2>/dev/null || true", folder).split()[0]) * KIB


def test_an_idle_daemon_is_small(host, flat):
    host.mount(flat)
    # Only what the daemon allocated: an unoptimised binary's own pages would outweigh it.
    status = sh(f"grep RssAnon /proc/{host.process.pid}/status", host.folder)
    assert int(status.split()[1]) * KIB < 30 * MIB


def test_memory_stays_within_its_budget(server, new_host, flat, mode):
    server.seed(flat, {f"in{n}": 96 * MIB for n in range(4)})
    host = new_host().configure(memory="96MiB").start()
    mount = host.mount(flat, *mode)
    before = host.peak_memory()
    server.model(write_ms=50)
    sh("for n in 0 1 2 3; do dd if=in$n of=out$n bs=1M status=none & done; wait", mount.path)
    assert mount.settle().sizes("out") == {f"out{n}": 96 * MIB for n in range(4)}
    assert host.peak_memory() - before < 96 * MIB


@pytest.mark.parametrize("files", [1, 96])
def test_warming_stays_within_the_memory_budget(server, new_host, flat, files):
    server.seed(flat, {f"f{n}": 192 * MIB // files for n in range(files)})
    host = new_host().configure(memory="64MiB").start()
    host.mount(flat)
    before = host.peak_memory()
    host.run("cache", "warm", "/mnt/data")
    assert disk_use(host.home / "cache") >= 192 * MIB
    assert host.peak_memory() - before < 64 * MIB


@pytest.mark.parametrize("total", [48 * MIB, pytest.param(GIB, marks=pytest.mark.long)])
def test_many_files_pass_through_a_small_cache(server, new_host, flat, mode, total):
    budget, size = total // 16, 256 * KIB
    names = [f"d{n % 8}/f{n}" for n in range(total // size)]
    server.seed(flat, {f"in/{name}": size for name in names})
    host = new_host().configure(cache_size=f"{budget // MIB}MiB").start()
    mount = host.mount(flat, *mode)
    for folder in (mount / "in").iterdir():
        shutil.copytree(folder, mount / "out" / folder.name, copy_function=shutil.copyfile)
        assert disk_use(host.home / "cache") <= budget + MIB
    mount.settle()
    assert [name for name in names if flat.get(f"out/{name}") != seeded(f"in/{name}", 0, size)] == []


@pytest.mark.root
def test_the_cache_leaves_a_tenth_of_the_disk_free(server, new_host, flat):
    server.seed(flat, {f"f{n}": 2 * MIB for n in range(64)})
    host = new_host()
    disk = host.small_disk("64m")
    mount = host.start().mount(flat)
    for n in range(64):
        assert (mount / f"f{n}").read_bytes() == seeded(f"f{n}", 0, 2 * MIB)
        assert shutil.disk_usage(disk).free >= 6 * MIB


@pytest.mark.root
def test_a_file_may_outgrow_the_local_disk(new_host, store, mode):
    host, size = new_host(), 320 * MIB
    host.small_disk("128m")
    mount = host.start().mount(store, *mode)
    descriptor = os.open(mount / "f", os.O_WRONLY | os.O_CREAT)
    write_seeded(descriptor, size)
    os.pwrite(descriptor, b"header", 0)
    os.close(descriptor)
    assert store.sizes() == {"f": size}, "such a file closes synchronously in both modes"
    assert store.get("f", 0, 64) == b"header" + seeded("f", 6, 58)
    assert all(store.get("f", at, 64) == seeded("f", at, 64) for at in range(MIB, size, 3 * MIB))


@pytest.mark.root
def test_losing_blocks_that_were_given_up_commits_nothing(server, new_host, flat, mode):
    flat.put("f", b"old")
    host = new_host()
    host.small_disk("128m")
    mount = host.start().mount(flat, *mode)
    server.fail("drop_blocks")
    descriptor = os.open(mount / "f", os.O_WRONLY | os.O_TRUNC)
    write_seeded(descriptor, 256 * MIB)
    with fails_with(EIO, ENOSPC, ESTALE):
        os.close(descriptor)
    assert flat.get("f") == b"old"


@pytest.mark.root
def test_a_full_journal_disk_gives_enospc_and_harms_nothing(new_host, flat, mode):
    flat.put("f", b"old")
    host = new_host()
    disk = host.small_disk("64m")
    mount = host.start().mount(flat, *mode)
    sh("cat /dev/zero > ballast || true", disk)
    with fails_with(ENOSPC):
        (mount / "f").write_bytes(noise(3 * MIB))
    host.run("sync", status=None)
    assert flat.get("f") == b"old"
    assert (mount / "f").read_bytes() == b"old"
    (disk / "ballast").unlink()
    (mount / "f").write_bytes(b"new")
    assert mount.settle().get("f") == b"new"


@pytest.mark.root
def test_a_writer_waits_for_running_commits_when_the_disk_is_short(server, new_host, flat):
    host = new_host()
    host.small_disk("48m")
    mount = host.start().mount(flat, "--write-back")
    server.model(write_ms=300)
    files = {f"f{n}": noise(2 * MIB, n) for n in range(48)}
    for name, data in files.items():
        (mount / name).write_bytes(data)
    assert mount.settle().files() == files


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_walk_of_a_million_files_stays_within_memory(server, host, flat):
    for top in range(10):
        server.seed(flat, {f"t{top}/d{d}/part-{f:05}.parquet": 1000 for d in range(100) for f in range(1000)})
    mount = host.mount(flat)
    assert int(sh("find . -type f -size +0 | wc -l", mount.path)) == 1_000_000
    assert host.peak_memory() < 512 * MIB


def test_a_folder_too_large_for_memory_is_listed_whole_in_pages(server, new_host, store, mode):
    # A marker and its prefix lie apart, and so now and then on two pages.
    rng, sizes = random.Random(1), {f"d/f{n:05}": 1 + n % 7 for n in range(24_000)}
    folders = [f"f{n:05}" for n in rng.sample(range(24_000), 200)] if not store.account.hierarchical else []
    sizes |= {f"d/{name}{ending}": 1 for name in folders for ending in [*(f".{n}" for n in range(20)), "/x"]}
    server.seed(store, sizes)
    names = {key.split("/")[1] for key in sizes}
    mount = new_host().configure(memory="32MiB").start().mount(store, *mode)
    with open(mount / "d/unsent", "wb") as unsent:
        unsent.write(b"1")
        assert sorted(os.listdir(mount / "d")) == sorted(names | {"unsent"})
    (mount / "d/unsent").unlink()
    plain = {it.name: it.stat().st_size for it in os.scandir(mount / "d") if it.name not in folders}
    assert plain == {name: sizes[f"d/{name}"] for name in names - set(folders)}
    assert [name for name in folders if not stat.S_ISDIR((mount / "d" / name).stat().st_mode)] == []
    assert {it.name for it in os.scandir(mount / "d") if it.is_dir()} == set(folders)
    with fails_with(ENOTEMPTY):
        (mount / "d").rmdir()
    assert "`memory`" in mount.host.run("cache", "warm", "/mnt/data/d", status=1).stderr


def test_a_listing_that_is_open_while_its_folder_outgrows_memory_or_moves_loses_nothing(server, new_host, lake):
    server.seed(lake, {f"d/f{n:05}": 1 for n in range(15_000)})
    mount = new_host().configure(memory="32MiB").start().mount(lake, "--freshness", "0s")
    with os.scandir(mount / "d") as early, os.scandir(mount / "d") as late:
        next(early)
        server.seed(lake, {f"d/g{n:05}": 1 for n in range(15_000)})
        assert len(os.listdir(mount / "d")) == 30_000
        time.sleep(1.2)
        assert sum(1 for _ in early) == 14_999
        next(late)
        (mount / "d").rename(mount / "e")
        with fails_with(ESTALE):
            list(late)


def test_warming_more_files_than_memory_holds_misses_none(server, new_host, flat):
    server.seed(flat, {f"t{t}/d{d}/f{n}": int(n == 0) for t in range(10) for d in range(20) for n in range(300)})
    host = new_host().configure(memory="32MiB").start()
    host.mount(flat)
    host.run("cache", "warm", "/mnt/data")
    assert host.json("cache", "status")["entries"] == 200
