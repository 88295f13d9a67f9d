"""Archives and Parquet, through the programs that people use on them.

Libraries that start threads are imported inside the job, which runs after a fork.
"""

import io
import zipfile

from benchmarks.trial import Trial
from benchmarks.workloads.common import (
    Sizes,
    await_stored,
    check_stored,
    local_copy,
    read_whole,
    reads,
    source_tree,
    writes,
)
from harness import KIB, sh
from harness.server import seeded


def check_local(trial: Trial, sizes: Sizes) -> None:
    for name, size in sizes.items():
        read_whole(trial.scratch, name, size)


def put_parquet(trial: Trial, names: list[str], rows: int, columns: int, groups: int) -> dict[str, int]:
    """Stores tables of about this many rows, and returns the sum of each column."""
    import numpy
    import pyarrow
    import pyarrow.parquet

    rng, sums = numpy.random.default_rng(5), {f"c{n}": 0 for n in range(columns)}
    for name in names:
        count, sink = rng.integers(rows * 3 // 4, rows * 5 // 4), pyarrow.BufferOutputStream()
        table = pyarrow.table({column: rng.integers(0, 2**40, count) for column in sums})
        pyarrow.parquet.write_table(table, sink, row_group_size=count // groups + 1, use_dictionary=False)
        trial.store.put(name, sink.getvalue().to_pybytes())
        sums = {column: total + int(table[column].to_numpy().sum()) for column, total in sums.items()}
    return sums


@reads
def query_parquet(trial: Trial) -> None:
    """DuckDB sums one column of twelve over 48 Parquet files."""
    import duckdb

    months = [(year, month) for year in range(2016, 2016 + trial.scaled(4)) for month in range(1, 13)]
    sums = put_parquet(trial, [f"taxi/year={y}/month={m}/part-0.parquet" for y, m in months], 200_000, 12, 4)
    database = duckdb.connect()
    with trial.timed() as root:
        total = database.sql(f"select sum(c7) from '{root}/taxi/year=*/month=*/*.parquet'").fetchall()
    assert total == [(sums["c7"],)], "wrong sum"


@reads
def plan_then_scan(trial: Trial) -> None:
    """pyarrow reads the footers of 60 Parquet files, and then two columns of sixteen from each."""
    import pyarrow.parquet

    sums = put_parquet(trial, [f"orders/part-{n:05}.parquet" for n in range(trial.scaled(60))], 80_000, 16, 3)
    columns = ["c4", "c11"]
    with trial.timed() as root:
        plan = {path: pyarrow.parquet.read_metadata(path) for path in sorted((root / "orders").iterdir())}
        tables = [pyarrow.parquet.ParquetFile(path, metadata=footer).read(columns) for path, footer in plan.items()]
    for column in columns:
        assert sum(int(table[column].to_numpy().sum()) for table in tables) == sums[column], "wrong sum"


@reads
def stream_columns(trial: Trial) -> None:
    """pyarrow reads one column of eight from 16 Parquet files, through a buffer of 32 KiB."""
    import pyarrow.parquet

    sums = put_parquet(trial, [f"events/{n:04}.parquet" for n in range(trial.scaled(16))], 400_000, 8, 5)
    with trial.timed() as root:
        paths = sorted((root / "events").iterdir())
        files = (pyarrow.parquet.ParquetFile(path, buffer_size=32 * KIB, pre_buffer=False) for path in paths)
        total = sum(int(file.read(["c5"])["c5"].to_numpy().sum()) for file in files)
    assert total == sums["c5"], "wrong sum"


@reads
def scan_pyarrow(trial: Trial) -> None:
    """pyarrow reads three columns of forty from 30 Parquet files, one after another."""
    import pyarrow.parquet

    sums = put_parquet(trial, [f"wide/part-{n:05}.snappy.parquet" for n in range(trial.scaled(30))], 50_000, 40, 2)
    columns = ["c2", "c3", "c31"]
    with trial.timed() as root:
        tables = [pyarrow.parquet.ParquetFile(path).read(columns) for path in sorted((root / "wide").iterdir())]
    for column in columns:
        assert sum(int(table[column].to_numpy().sum()) for table in tables) == sums[column], "wrong sum"


@reads
def tar_create(trial: Trial) -> None:
    """tar of a source tree of 800 files in the mount."""
    sizes = trial.store.seed(source_tree("src", trial.scaled(800)), 0)
    with trial.timed() as root:
        # Some tools give a folder a new time at each look, and tar then warns with status 1.
        sh(f"tar -cf src.tar -C {root} src || test $? = 1", trial.scratch)
    sh("tar -xf src.tar", trial.scratch)
    check_local(trial, sizes)


@reads
def unzip_out(trial: Trial) -> None:
    """unzip of an archive in the mount, with 4,000 members, to the local disk."""
    sizes, archive = source_tree("src", trial.scaled(4000)), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        for name, size in sizes.items():
            members.writestr(name, seeded(name, 0, size))
    trial.store.put("src.zip", archive.getvalue())
    with trial.timed() as root:
        sh(f"unzip -q {root}/src.zip", trial.scratch)
    check_local(trial, sizes)


@writes
def tar_extract(trial: Trial) -> None:
    """tar -x of a source tree of 250 files into the mount."""
    sizes = source_tree("src", trial.scaled(250))
    local_copy(trial, sizes)
    sh("tar -cf src.tar src", trial.scratch)
    with trial.timed() as root:
        sh(f"tar -xf src.tar --no-same-owner -C {root}", trial.scratch)
        await_stored(trial, "src/", sizes)
    check_stored(trial, sizes)
