"""Times `lakemount fs cp` beside `rclone copy`, and `dbutils.fs` beside the same work without it."""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.tools import TOOLS
from benchmarks.trial import Conditions, Trial, run
from benchmarks.workloads.common import Job, Sizes, check_stored, local_copy, read_whole, small_files
from benchmarks.workloads.common import spot_check_stored as check_large
from benchmarks.workloads.common import stream as read_large
from harness import GIB, KIB, MIB, sh
from harness.server import seeded
from lakemount import dbutils

# Many transfers at once, and no checksums or extra requests. RCLONE_TUNING replaces them.
RCLONE = (
    "--no-check-dest --inplace --ignore-size --ignore-checksum --azureblob-disable-checksum "
    "--azureblob-no-check-container --azureblob-no-head-object --transfers=128 --checkers=64 "
    "--azureblob-chunk-size=8M --azureblob-upload-concurrency=32 --multi-thread-streams=32 "
    "--multi-thread-chunk-size=16M"
)


def copy(trial: Trial, is_up: bool) -> None:
    """Times a copy of the folder `t`."""
    mount, local = trial.mount, str(trial.scratch / "t")
    account, container = mount.container.account, mount.container.name
    if mount.tool.is_peer:
        # Without its HEAD requests it takes any path in a container for a file.
        local = str(trial.scratch)
        command = ["rclone", "copy", "--config=", "--include=/t/**", *os.environ.get("RCLONE_TUNING", RCLONE).split()]
        remote = f":azureblob,account={account.name},key='{account.key}',endpoint='{account.endpoint}':{container}"
    else:
        command, remote = ["lakemount", "fs", "cp", "-r"], "dbfs:/mnt/data/t"
    os.sync()
    # The large file is in memory twice: in the page cache, and in the service.
    with trial.timed(memory=10 * GIB):
        ends = [local, remote] if is_up else [remote, local]
        subprocess.run([*command, *ends], env=mount.env, stdout=subprocess.DEVNULL, check=True)


def ten_thousand(trial: Trial) -> Sizes:
    return small_files("t", trial.scaled(100), 100, 8 * KIB)


def small_up(trial: Trial) -> None:
    local_copy(trial, sizes := ten_thousand(trial))
    copy(trial, is_up=True)
    assert trial.store.sizes() == sizes, "files are missing"
    check_stored(trial, dict(list(sizes.items())[::10]))


def small_down(trial: Trial) -> None:
    sizes = trial.store.seed(ten_thousand(trial), 0)
    copy(trial, is_up=False)
    for name, size in sizes.items():
        read_whole(trial.scratch, name, size)


def large_up(trial: Trial) -> None:
    size, step = trial.scaled(4 * GIB), 16 * MIB
    (trial.scratch / "t").mkdir()
    with (trial.scratch / "t/big").open("wb") as file:
        file.writelines(seeded("t/big", at, min(step, size - at)) for at in range(0, size, step))
    copy(trial, is_up=True)
    check_large(trial, "t/big", size, "t/big")


def large_down(trial: Trial) -> None:
    sizes = trial.store.seed({"t/big": trial.scaled(4 * GIB)})
    copy(trial, is_up=False)
    read_large(trial.scratch, "t/big", sizes["t/big"])


def listing(count: Callable[[Path], int]) -> Job:
    def job(trial: Trial) -> None:
        sizes = trial.store.seed({f"t/part-{n:06}.parquet": 100 for n in range(trial.scaled(100_000))}, 0)
        os.environ["LAKEMOUNT_HOME"] = str(trial.mount.home / "lakemount")
        with trial.timed() as root:
            assert count(root) == len(sizes), "wrong listing"

    return job


def small_calls(trial: Trial) -> None:
    """The median of the slowest kind of call. The service has no latency, so this is a bound on what lakemount adds."""
    trial.store.server.heal()
    trial.mount.start()
    os.environ["LAKEMOUNT_HOME"] = trial.mount.env["LAKEMOUNT_HOME"]
    calls: list[Callable[[str], object]] = [
        dbutils.fs.mkdirs,
        lambda folder: dbutils.fs.put(f"{folder}/f", ""),
        lambda folder: dbutils.fs.head(f"{folder}/f"),
        dbutils.fs.ls,
        lambda folder: dbutils.fs.cp(f"{folder}/f", f"{folder}/g"),
        lambda folder: dbutils.fs.mv(f"{folder}/g", f"{folder}/h"),
        lambda folder: dbutils.fs.rm(f"{folder}/h"),
        lambda folder: dbutils.fs.rm(folder, True),
        lambda _: dbutils.fs.mounts(),
        lambda _: dbutils.secrets.get("bench", "key"),
    ]

    def seconds(call: Callable[[str], object], number: int) -> float:
        start = time.perf_counter()
        call(f"/mnt/data/d{number}")
        return time.perf_counter() - start

    with contextlib.redirect_stdout(io.StringIO()):
        trial.report({"seconds": max(statistics.median(seconds(call, n) for n in range(100)) for call in calls)})


COPIERS = ["lakemount", "rclone"]
JOBS: dict[str, tuple[Job, list[str]]] = {
    **{job.__name__: (job, COPIERS) for job in (small_up, small_down, large_up, large_down)},
    "ls_l": (listing(lambda root: sh("ls -l t", root).count("\n") - 1), ["lakemount"]),
    "dbutils_ls": (listing(lambda _: len(dbutils.fs.ls("/mnt/data/t"))), ["lakemount"]),
    "small_calls": (small_calls, ["lakemount"]),
}


def measure(args: argparse.Namespace) -> None:
    conditions, failed = Conditions(args.scale, 0, args.hierarchical, args.tls), False
    for name in args.only:
        job, tools = JOBS[name]
        tools = [tool for tool in tools if TOOLS[tool].is_installed and tool in args.tools]
        rounds = [[run(job, TOOLS[tool], conditions, 120) for tool in tools] for _ in range(args.runs)]
        for tool, results in zip(tools, zip(*rounds, strict=True), strict=True):
            errors = [result["error"] for result in results if "error" in result]
            failed |= bool(errors)
            times = errors[:1] or [f"{seconds:.4f} s" for seconds in sorted(it["seconds"] for it in results)]
            print(f"{name:12} {tool:10} {'  '.join(times)}", flush=True)
    sys.exit(failed)


def add_options(command: argparse.ArgumentParser) -> None:
    command.set_defaults(action=measure)
    command.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    command.add_argument("--tools", nargs="+", choices=COPIERS, default=COPIERS)
    command.add_argument("--runs", type=int, default=1)
    command.add_argument("--scale", type=float, default=1.0, help="multiplies each job's size")
    command.add_argument("--hierarchical", action="store_true", help="use a Data Lake account")
    command.add_argument("--tls", action="store_true", help="reach the service by HTTPS")
