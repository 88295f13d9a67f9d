"""One workload on one tool: a fresh server, a cold mount, a time limit."""

import contextlib
import mmap
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import confine
from benchmarks.store import Store
from benchmarks.tools import Mount, Tool
from harness import GIB, MIB, Server
from harness.certificate import Certificate
from harness.support import make_removable

Result = dict[str, Any]

# A standard account in the client's own region.
IN_REGION = {"read_ms": 10, "write_ms": 12, "list_ms": 10, "list_entry_us": 100, "stream_mib_s": 100}


@dataclass(frozen=True)
class Conditions:
    scale: float
    slow_tail: float
    hierarchical: bool
    tls: bool


@dataclass
class Trial:
    store: Store
    mount: Mount
    scratch: Path
    scale: float
    report: Callable[[Result], None]

    def scaled(self, amount: int) -> int:
        return max(1, int(amount * self.scale))

    @contextlib.contextmanager
    def timed(self, memory: int = 4 * GIB) -> Iterator[Path]:
        """Mounts if need be, and then times the block, which is given the mount's path."""
        if not self.mount.process:
            self.mount.start()
        # A virtual machine hands idle memory back to its host and refills it six times slower.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        free_memory = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        mmap.mmap(-1, min(self.scaled(memory), free_memory * 3 // 4), flags=flags).close()
        cpu_before, _ = self.mount.usage()
        with self.store.server.traffic() as traffic:
            start = time.perf_counter()
            yield self.mount.path
            seconds = time.perf_counter() - start
        cpu, peak = self.mount.usage()
        self.report(
            {
                "seconds": seconds,
                "cpu": cpu - cpu_before,
                "peak_mib": peak / MIB,
                "requests": traffic.requests,
                "down_mib": traffic.bytes_down / MIB,
                "up_mib": traffic.bytes_up / MIB,
            }
        )


def run(job: Callable[[Trial], None], tool: Tool, conditions: Conditions, limit: float) -> Result:
    """What the job reported, with `error` set if it failed or outran the limit."""
    inbox, outbox = multiprocessing.Pipe(duplex=False)

    def work(scratch: Path, store: Store) -> None:
        os.setsid()
        confine.to_folder(scratch)
        mount = Mount(tool, store.container, scratch / "host")
        try:
            job(Trial(store, mount, scratch, conditions.scale, outbox.send))
        except Exception as error:
            outbox.send({"error": " ".join(f"{type(error).__name__}: {error}".split())[:240]})
        finally:
            mount.stop(crash=True)

    with tempfile.TemporaryDirectory(prefix="lakemount-benchmark-") as scratch, _serve(conditions) as store:
        worker = multiprocessing.get_context("fork").Process(target=work, args=(Path(scratch), store))
        worker.start()
        try:
            worker.join(limit)
            result: Result = {"error": f"over {limit:.0f} s"} if worker.is_alive() else {}
            if worker.exitcode:
                result = {"error": f"the job died with status {worker.exitcode}"}
        finally:
            _clean_up(worker, Path(scratch))
        while inbox.poll():
            result |= inbox.recv()
        return result


@contextlib.contextmanager
def _serve(conditions: Conditions) -> Iterator[Store]:
    confine.to_loopback()
    binary = Path(shutil.which("testserver") or "testserver")
    with (
        tempfile.TemporaryDirectory(prefix="lakemount-benchmark-") as keys,
        contextlib.closing(Server(Certificate(Path(keys)) if conditions.tls else None, binary)) as server,
    ):
        server.model(**IN_REGION, slow=conditions.slow_tail)
        yield Store(server, server.account(conditions.hierarchical, conditions.tls).new_container())


def _clean_up(worker: multiprocessing.process.BaseProcess, scratch: Path) -> None:
    """Ends what a stuck job left: the tool first, since that frees processes blocked on it."""
    groups = [int(file.read_text()) for file in scratch.glob("host.pid")]
    if worker.pid and worker.is_alive():
        groups.append(worker.pid)
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    worker.join()
    make_removable(scratch)
