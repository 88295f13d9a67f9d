"""How each tool mounts the container. Every program is found on PATH."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import Container
from harness.support import mounted_under, unmount_under


class Mount:
    """A tool's process and its mount. `home` holds its cache and outlives a restart."""

    def __init__(self, tool: Tool, container: Container, home: Path) -> None:
        self.tool, self.container, self.home = tool, container, home
        self.root = home / "root"
        self.path = self.root
        self.env = os.environ | {"HOME": str(home)}
        if container.account.authority:
            self.env["SSL_CERT_FILE"] = str(container.account.authority)
        self.process: subprocess.Popen[bytes] | None = None
        self.root.mkdir(parents=True)

    def start(self) -> None:
        self.tool.start(self)
        assert self.process
        deadline = time.monotonic() + 20
        while not mounted_under(self.root):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"no mount: {(self.home / 'log').read_text()[-400:]}")
            time.sleep(0.02)

    def spawn(self, *arguments: object) -> None:
        command = [self.tool.program, *map(str, arguments)]
        with open(self.home / "log", "a") as log:
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log, start_new_session=True)
        self.home.with_suffix(".pid").write_text(str(self.process.pid))

    def stop(self, crash: bool = False) -> None:
        if not self.process:
            return
        if not crash:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process = None
        self.home.with_suffix(".pid").unlink()
        unmount_under(self.root)

    def usage(self) -> tuple[float, int]:
        """CPU seconds and peak resident bytes, summed over the tool's process group."""
        assert self.process
        cpu, peak = 0.0, 0
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                fields = (entry / "stat").read_text().rpartition(")")[2].split()
                if int(fields[2]) == self.process.pid:
                    cpu += (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
                    peak += int((entry / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        return cpu, peak


@dataclass(frozen=True)
class Tool:
    program: str
    start: Callable[[Mount], None]
    durable: bool
    """Whether the service has a file's bytes when `close` returns."""

    @property
    def is_peer(self) -> bool:
        return self.program != "lakemount"

    @property
    def is_installed(self) -> bool:
        return shutil.which(self.program) is not None


def lakemount(*options: str) -> Tool:
    def start(mount: Mount) -> None:
        def cli(*args: str, stdin: str = "") -> None:
            command = ["lakemount", *args]
            subprocess.run(command, env=mount.env, input=stdin, text=True, stdout=subprocess.DEVNULL, check=True)

        state, container = mount.home / "lakemount", mount.container
        first_start = not state.exists()
        mount.env["LAKEMOUNT_HOME"] = str(state)
        mount.path = mount.root / "mnt" / "data"
        mount.spawn("daemon", "--root", mount.root)
        cli("wait")
        if first_start:
            cli("secrets", "create-scope", "bench")
            cli("secrets", "put-secret", "bench", "key", stdin=container.account.key)
            key = f"{container.key_setting}={{{{secrets/bench/key}}}}"
            cli("mount", container.source, "/mnt/data", "--config", key, "--endpoint", container.endpoint, *options)

    return Tool("lakemount", start, durable="--write-back" not in options)


def rclone(*options: str) -> Tool:
    def start(mount: Mount) -> None:
        account = mount.container.account
        remote = f":azureblob,account={account.name},key='{account.key}',endpoint='{account.endpoint}'"
        source = f"{remote}:{mount.container.name}"
        mount.spawn("mount", source, mount.root, "--cache-dir", mount.home / "cache", "--vfs-cache-mode=full", *options)

    return Tool("rclone", start, durable=False)


def blobfuse2(cache: str, **settings: object) -> Tool:
    def start(mount: Mount) -> None:
        account = mount.container.account
        scratch = {"path": str(mount.home / "cache"), "cleanup-on-start": True} if cache == "file_cache" else {}
        config = {
            "logging": {"type": "base", "level": "log_err", "file-path": str(mount.home / "blobfuse2.log")},
            "components": ["libfuse", cache, "attr_cache", "azstorage"],
            cache: scratch | {name.replace("_", "-"): value for name, value in settings.items()},
            "azstorage": {
                "type": "adls" if account.hierarchical else "block",
                "mode": "key",
                "account-name": account.name,
                "account-key": account.key,
                "container": mount.container.name,
                "endpoint": account.endpoint,
                "use-http": not account.authority,
            },
        }
        path = mount.home / "blobfuse2.yaml"
        path.write_text(json.dumps(config))
        mount.spawn("mount", mount.root, f"--config-file={path}", "--foreground", "--disable-version-check")

    return Tool("blobfuse2", start, durable=True)


# Each peer runs with its usual settings, and with the fastest that were found for it.
TOOLS = {
    "lakemount": lakemount(),
    "lakemount-wb": lakemount("--write-back"),
    "blobfuse2": blobfuse2("file_cache"),
    "blobfuse2-tuned": blobfuse2("block_cache", block_size_mb=8, prefetch=32, parallelism=64, mem_size_mb=2048),
    "rclone": rclone("--links", "--azureblob-directory-markers"),
    "rclone-tuned": rclone(
        "--vfs-write-back=10ms", "--transfers=64", "--vfs-read-chunk-streams=16", "--vfs-read-chunk-size=4M"
    ),
}
