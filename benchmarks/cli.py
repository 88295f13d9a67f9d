"""Times every command of the CLI, on a host with next to nothing and on one with a lot."""

import argparse
import subprocess
import sys
import time

from benchmarks.tools import TOOLS
from benchmarks.trial import Conditions, Trial, run
from benchmarks.workloads.common import Job, small_files
from harness import KIB

# The mounts, and the folders of 100 files in the tree that commands work on.
HOSTS = {"small": (1, 1), "large": (100, 200)}
# In an order in which each can run. SOURCE is the container, and CREDENTIAL the options that reach it.
COMMANDS = """
mount SOURCE /mnt/new CREDENTIAL
update-mount SOURCE /mnt/new --read-only
unmount /mnt/new
mounts
refresh-mounts
status
doctor /mnt/data
doctor
sync
recover list
secrets create-scope new
secrets put-secret new key
secrets get-secret new key
secrets list-secrets new
secrets delete-scope new
locations add lake SOURCE CREDENTIAL
volumes set-root SOURCEmanaged
volumes create a.b.c
volumes list
volumes drop a.b.c
cache warm /mnt/data/t
cache status
cache evict /mnt/data/t
fs ls -rl /mnt/data/t
fs cat /mnt/data/t/d000/*
fs mkdir /mnt/data/a/b
fs cp -r /mnt/data/t /mnt/data/u
fs cp -r --skip-existing /mnt/data/t /mnt/data/u
fs mv -r /mnt/data/u /mnt/data/v
fs rm -r /mnt/data/v
spark-conf
workspace join SOURCEteam CREDENTIAL
workspace leave
stop
start
""".strip().splitlines()


def on_host(mounts: int, folders: int) -> Job:
    def job(trial: Trial) -> None:
        trial.store.seed(small_files("t", folders, 100, 8 * KIB), 0)
        trial.mount.start()
        container = trial.mount.container
        credential = f"--endpoint {container.endpoint} --config {container.key_setting}={{{{secrets/bench/key}}}}"

        def seconds(command: str) -> float:
            words = command.replace("SOURCE", container.source).replace("CREDENTIAL", credential).split()
            start = time.perf_counter()
            done = subprocess.run(["lakemount", *words], env=trial.mount.env, input=b"x", capture_output=True)
            assert done.returncode == 0, f"{command}: {done.stderr.decode()}"
            return time.perf_counter() - start

        for number in range(1, mounts):
            seconds(f"mount SOURCEm{number} /mnt/m{number} CREDENTIAL")
        try:
            trial.report({command: seconds(command) for command in COMMANDS})
        finally:
            seconds("stop")

    return job


def measure(args: argparse.Namespace) -> None:
    conditions = Conditions(1, 0, args.hierarchical, tls=False)
    results = [run(on_host(*size), TOOLS["lakemount"], conditions, 120) for size in HOSTS.values()]
    for result in results:
        if "error" in result:
            sys.exit(result["error"])
    print(f"{'':50}", *(f"{host:>9}" for host in HOSTS))
    for command in COMMANDS:
        print(f"{command:50}", *(f"{result[command]:7.3f} s" for result in results))


def add_options(command: argparse.ArgumentParser) -> None:
    command.set_defaults(action=measure)
    command.add_argument("--hierarchical", action="store_true", help="use a Data Lake account")
