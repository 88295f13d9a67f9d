"""Fetching ahead: that it happens, and what it may waste. Judged by requests and bytes, never by time."""

import io
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pyarrow
import pyarrow.parquet
import pytest

from harness import GIB, KIB, MIB, eventually, seeded, sh

START_UP = 32 * MIB
# On a busy machine a few reads are late, and are sent twice.
SECOND_COPIES = 16 * MIB
STREAM_IN_FLIGHT = 64 * MIB + SECOND_COPIES


@pytest.fixture
def path(server, host, store):
    """A mount of a service that is slow enough for fetching ahead to get ahead."""
    mount = host.mount(store, "--freshness", "1m")
    server.model(read_ms=5, list_ms=5)
    return mount.path


def settled(server):
    assert eventually(lambda: server.in_flight() == 0)


def fetched(server):
    settled(server)
    return {entry["name"] for entry in server.log() if entry["operation"] == "GetBlob"}


def read_start(path, size):
    with open(path, "rb", buffering=0) as file:
        return file.read(size)


def test_a_stream_is_fetched_once_in_large_ranges(server, store, path):
    server.seed(store, {"f": 128 * MIB})
    with server.traffic() as traffic:
        sh("cat f > /dev/null", path)
    assert traffic.bytes_down <= 128 * MIB + SECOND_COPIES and traffic.total < 128, traffic


@pytest.mark.parametrize("read", [4 * KIB, MIB, 64 * MIB])
def test_an_abandoned_stream_wastes_little(server, store, path, read):
    server.seed(store, {"f": 4 * GIB})
    with server.traffic() as traffic:
        began = time.monotonic()
        sh(f"head -c {read} f > /dev/null", path)
        # A busy machine can hold the reader up for the 2 s after which the allowance is renewed.
        allowances = 1 + (time.monotonic() - began > 2)
        settled(server)
    # A stream in full flight has a window of ranges ahead of it.
    assert traffic.bytes_down < read * 1.1 + (START_UP if read <= MIB else allowances * STREAM_IN_FLIGHT), traffic


def test_random_reads_fetch_what_was_asked(server, store, path):
    server.seed(store, {"f": 4 * GIB})
    with server.traffic() as traffic, open(path / "f", "rb", buffering=0) as file:
        for at in random.Random(1).sample(range(4 * GIB - MIB), 60):
            assert os.pread(file.fileno(), 64 * KIB, at) == seeded("f", at, 64 * KIB)
        settled(server)
    assert traffic.bytes_down < 60 * 160 * KIB and traffic.total < 75, traffic


@pytest.mark.parametrize("order", ["listed", "shuffled"])
def test_a_sweep_is_fetched_ahead_and_only_once(server, store, path, order):
    names = [f"set/d{d}/f{f:03}" for d in range(4) for f in range(100)]
    server.seed(store, dict.fromkeys(names, 32 * KIB))
    os.listdir(path / "set/d0")
    if order == "shuffled":
        random.Random(1).shuffle(names)
    with server.traffic() as traffic, ThreadPoolExecutor(8 if order == "shuffled" else 1) as pool:
        first = list(pool.map(lambda name: (path / name).read_bytes(), names[:250]))
        assert eventually(lambda: len(fetched(server)) > 260), "nothing was fetched ahead"
        rest = list(pool.map(lambda name: (path / name).read_bytes(), names[250:]))
    assert first + rest == [seeded(name, 0, 32 * KIB) for name in names]
    assert traffic.total < 400 * 1.25 and traffic.bytes_down < 400 * 32 * KIB * 1.1 + MIB, traffic


def test_a_sweep_of_headers_does_not_pull_whole_files(server, store, path):
    server.seed(store, {f"d/f{n:03}": 16 * MIB for n in range(200)})
    with server.traffic() as traffic:
        for name in sorted(os.listdir(path / "d")):
            assert read_start(path / "d" / name, KIB) == seeded(f"d/{name}", 0, KIB)
        settled(server)
    assert traffic.bytes_down < 200 * 160 * KIB, traffic


@pytest.mark.parametrize("pick", ["first", "sample", "one_kind"])
def test_speculation_that_misses_stops(server, store, path, pick):
    size, names = 256 * KIB, [f"d/f{n:04}.{'txt' if n % 10 == 0 else 'bin'}" for n in range(2000)]
    server.seed(store, dict.fromkeys(names, size))
    os.listdir(path / "d")
    chosen = {"first": names[:30], "sample": random.Random(1).sample(names, 100), "one_kind": names[::10]}[pick]
    with server.traffic() as traffic:
        for name in chosen:
            assert (path / name).read_bytes() == seeded(name, 0, size)
        settled(server)
    assert traffic.bytes_down < len(chosen) * size * 1.1 + START_UP + MIB, traffic


def test_a_known_file_is_read_beside_its_revalidation_while_that_pays(server, host, flat):
    names = [f"f{n:04}" for n in range(2000)]
    server.seed(flat, dict.fromkeys(names, KIB))
    mount = host.mount(flat, "--freshness", "0s")
    os.listdir(mount.path)
    *sample, changed = random.Random(1).sample(names, 30)
    assert all((mount / name).read_bytes() == seeded(name, 0, KIB) for name in sample)
    flat.put(changed, b"newer")
    server.fail("stall", operation="GetProperties", path=changed, times=9)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit((mount / changed).read_bytes)
        try:
            assert eventually(
                lambda: any(it["operation"] == "GetBlob" and it["name"] == changed for it in server.log()), 3
            )
        finally:
            server.heal()
        assert reading.result() == b"newer"
    with server.traffic() as traffic:
        sh("stat f0{000..399} > /dev/null", mount.path)
    assert traffic.requests.get("GetBlob", 0) <= 64, traffic


@pytest.mark.parametrize("size", [GIB, 1024 * GIB])
def test_only_a_stream_larger_than_memory_leaves_the_page_cache(server, host, flat, size):
    server.seed(flat, {"f": size})
    mount = host.mount(flat, "--freshness", "1m")
    with open(mount / "f", "rb", buffering=0) as file:
        for at in range(0, 160 * MIB, MIB):
            assert file.read(MIB) == seeded("f", at, MIB)

        def reaches_the_daemon():
            before = host.json("status")["mounts"][0]["read_bytes"]
            assert os.pread(file.fileno(), MIB, 40 * MIB) == seeded("f", 40 * MIB, MIB)
            return host.json("status")["mounts"][0]["read_bytes"] > before

        assert eventually(reaches_the_daemon) if size > GIB else not reaches_the_daemon()


def test_a_walk_reads_no_content_and_few_listings(server, store, path):
    server.seed(store, {f"t/m={m}/d={d}/part-{p}": 1000 for m in range(12) for d in range(28) for p in range(3)})
    with server.traffic() as traffic:
        assert int(sh("find t -type f -size +0 | wc -l", path)) == 1008
    assert "GetBlob" not in traffic.requests and traffic.total < 60, traffic


def test_archived_blobs_are_never_read_ahead_and_cool_ones_sparingly(server, flat, host):
    names = [f"d/f{n:03}" for n in range(120)]
    server.seed(flat, dict.fromkeys(names, 32 * KIB))
    archived, cold = names[40:80:2], names[41:80:2]
    for name in archived + cold:
        flat.blob(name).set_standard_blob_tier("Archive" if name in archived else "Cold")
    mount = host.mount(flat)
    server.model(read_ms=5)
    for name in sorted(os.listdir(mount / "d"))[:40]:
        (mount / "d" / name).read_bytes()
    assert not fetched(server) & set(archived)
    assert len(fetched(server) & set(cold)) <= 4


def test_the_switch_turns_all_speculation_off(server, new_host, flat):
    server.seed(flat, {f"d{d}/f{n:02}": 32 * KIB for d in range(5) for n in range(50)} | {"big": GIB})
    mount = new_host().configure(speculation=False).start().mount(flat)
    with server.traffic() as traffic:
        sh("cat d0/f[012]* > /dev/null; head -c 16M big > /dev/null", mount.path)
    assert len(fetched(server)) == 31
    assert traffic.bytes_down < 19 * MIB, traffic


@pytest.mark.parametrize("name", ["f00007", "missing"])
def test_one_lookup_in_a_huge_folder_is_one_or_two_requests(server, store, path, name):
    server.seed(store, {f"d/f{n:05}": 1 for n in range(20_000)})
    # So slow that no hiccup of this machine makes a request look late.
    server.model(read_ms=500, list_ms=500)
    (path / "d").stat()
    with server.traffic() as traffic:
        assert (path / "d" / name).exists() == (name != "missing")
        settled(server)
    assert traffic.total <= 2 and traffic.bytes_down < 20 * KIB, traffic


@pytest.mark.parametrize("seeks", [True, False])
def test_a_split_listing_is_whole(server, store, path, seeks):
    rng = random.Random(1)
    names = {f"{rng.choice(['', 'part-', 'é', '~', 'Z'])}{rng.getrandbits(40):x}" for _ in range(12_000)}
    server.seed(store, {f"d/{name}{'/f' * name.endswith('00')}": 1 for name in names})
    server.model(list_ms=5, page_size=500, ignore_start_from=not seeks)
    with server.traffic() as traffic:
        assert sorted(os.listdir(path / "d")) == sorted(names)
    assert traffic.bytes_down < len(names) * 1500, traffic


def test_a_busy_folder_is_revalidated_by_listing(server, host, flat):
    server.seed(flat, {f"d/f{n}": 1 for n in range(300)})
    mount = host.mount(flat, "--freshness", "1s")
    server.model(read_ms=20)
    with server.traffic() as traffic:
        sh("for round in 1 2 3; do stat d/f{0..299} > /dev/null; sleep 1.1; done", mount.path)
    assert traffic.total < 150, traffic


def test_a_new_small_file_costs_one_request(server, store, path):
    with server.traffic() as traffic:
        (path / "d").mkdir()
        for n in range(100):
            (path / f"d/f{n}").write_bytes(b"1")
    assert traffic.total < 120, traffic


@pytest.mark.parametrize("plans", [False, True])
def test_parquet_columns_are_fetched_ahead_and_others_are_not(server, store, path, plans):
    table, sink = pyarrow.table({f"c{n}": numpy.arange(120_000) * n for n in range(12)}), io.BytesIO()
    pyarrow.parquet.write_table(table, sink, row_group_size=60_000, use_dictionary=False, compression="none")
    store.put_all({f"t/part-{n:02}.parquet": sink.getvalue() for n in range(12)})
    files = sorted((path / "t").iterdir())

    def reads_of(file):
        return sum(it["operation"] == "GetBlob" and it["name"] == f"t/{file.name}" for it in server.log())

    with server.traffic() as traffic:
        footers = {file: pyarrow.parquet.read_metadata(file) for file in files if plans}
        settled(server)
        for_footer = max(1, reads_of(files[6]))
        for file in files:
            assert pyarrow.parquet.ParquetFile(file, metadata=footers.get(file)).read(["c7"]) == table.select(["c7"])
            if file == files[5]:
                assert eventually(lambda: reads_of(files[6]) > for_footer), "no sibling was fetched ahead"
        settled(server)
    assert traffic.bytes_down < len(sink.getvalue()) * 12 / 4, traffic


def test_a_file_that_only_looks_like_parquet_is_just_bytes(store, path):
    rng = random.Random(1)
    lengths = [0, 1, 100, 5000, 2 * MIB, 2**31, 2**32 - 1]
    fillers = {"noise": rng.randbytes(MIB), "nested": b"\x1c" * MIB, "lists": b"\x19\xfc\xff\xff\xff\x7f" * 200_000}
    files = {
        f"{kind}-{length}.parquet": b"PAR1" + filler + length.to_bytes(4, "little") + b"PAR1"
        for kind, filler in fillers.items()
        for length in lengths
    }
    store.put_all(files)
    for name, data in files.items():
        with open(path / name, "rb", buffering=0) as file:
            for at in (len(data) - 8, len(data) - 64 * KIB, 4):
                assert os.pread(file.fileno(), 64 * KIB, at) == data[at : at + 64 * KIB]


SLOWED = {
    "GetBlob": "cat f > /dev/null",
    "GetProperties": "for n in $(seq 150); do test -e d/f; done",
    "ListBlobs": "for n in $(seq 150); do ls d > /dev/null; done",
}


@pytest.mark.parametrize("operation", SLOWED)
def test_a_request_far_slower_than_its_peers_is_sent_again(server, host, store, operation):
    server.seed(store, {"f": 256 * MIB, "d/f": 1})
    mount, stalls = host.mount(store, "--freshness", "0s"), 3
    server.model(read_ms=5, list_ms=5)
    for turn in range(stalls):
        server.fail("stall", operation=operation, skip=3 + 40 * turn)
    with server.traffic() as traffic:
        sh(SLOWED[operation], mount.path)
        assert server.faults_left() == 0
        server.heal()
    assert traffic.bytes_down < 256 * MIB * 1.1, traffic
    # One with no second copy times out and is tried again. On a busy machine the turn may have gone to another.
    assert host.json("status")["mounts"][0]["requests"]["retries"] < stalls
