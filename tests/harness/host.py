"""One machine's worth of lakemount: its own state, root and daemon."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.account import Container
from harness.namespace import Namespace
from harness.support import LAKEMOUNT, eventually, fails_with, make_removable, mounted_under, sh, unmount_under

# Nothing listens on this port. It stands in for every address that a credential would otherwise default to.
NOWHERE = "http://127.0.0.1:9"
MAY_START_A_DAEMON = {"daemon", "start", "mount", "update-mount", "refresh-mounts"}


class Host:
    """Mounts sit under `root`, or in a namespace at the real /mnt. Change `env` before `start`."""

    def __init__(self, folder: Path, namespace: Namespace | None = None) -> None:
        self.folder, self.namespace = folder, namespace
        self.home = folder / "home"
        self.root = namespace.root if namespace else folder / "root"
        self.process: subprocess.Popen[bytes] | None = None
        self.env = {
            "PATH": f"{LAKEMOUNT.parent}:{os.environ['PATH']}",
            "LANG": "C.UTF-8",
            "HOME": str(folder / "user"),
            "LAKEMOUNT_HOME": str(self.home),
            "AZURE_AUTHORITY_HOST": NOWHERE,
            "AZURE_POD_IDENTITY_AUTHORITY_HOST": NOWHERE,
            "RUST_BACKTRACE": "1",
        } | {name: value for name, value in os.environ.items() if name in ("LAKEMOUNT_LOG", "RUST_LOG")}
        self._has_safe_root = namespace is not None
        self._scopes: set[str] = set()
        (folder / "user").mkdir(parents=True)
        self.root.mkdir(exist_ok=True)

    def command(self, *args: object) -> list[str]:
        words = [str(arg) for arg in args]
        self._has_safe_root |= "--root" in words
        if words and words[0] in MAY_START_A_DAEMON and "--help" not in words:
            assert self._has_safe_root, "this could mount on the machine's own /mnt: start the host with --root first"
        return [*(self.namespace.enter if self.namespace else []), str(LAKEMOUNT), *words]

    def run(
        self, *args: object, stdin: str = "", status: int | None = 0, env: dict[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Runs `lakemount ARGS`, which must exit with `status` unless that is None."""
        done = subprocess.run(
            self.command(*args), input=stdin, env=self.env | (env or {}), capture_output=True, text=True, timeout=100
        )
        assert status in (None, done.returncode), f"{args} exited {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def json(self, *args: object) -> Any:
        return json.loads(self.run(*args, "--json").stdout)

    def configure(self, **settings: object) -> Host:
        """Writes the daemon's settings, before the first start."""
        self.home.mkdir(mode=0o700, exist_ok=True)
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        (self.home / "mounts.toml").write_text("\n".join(["[settings]", *lines, ""]))
        return self

    def small_disk(self, size: str, folder: str = "") -> Path:
        """Puts the host's state, or one folder of it, on a file system of this size."""
        (self.home / folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        sh(f"mount -t tmpfs -o size={size},mode=700 small {self.home / folder}", self.folder)
        return self.home / folder

    def start(self, *options: object) -> Host:
        """Runs the daemon in the foreground, and waits until it has tried every mount."""
        command = self.command("daemon", *([] if self.namespace else ["--root", self.root]), *options)
        with (self.folder / "daemon.log").open("a") as log:
            self.process = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.run("wait")
        return self

    def stop(self) -> None:
        self.run("stop")
        if self.process:
            self.process.wait(30)

    def kill(self) -> None:
        """`kill -9` for this host's daemon however it was started, leaving its dead mounts in place."""
        pids = self.pids()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if self.process:
            self.process.wait(30)
        assert eventually(lambda: all(map(_has_ended, pids))), "the daemon outlived kill -9"

    def restart(self, crash: bool = False) -> None:
        self.kill() if crash else self.stop()
        self.start()

    def pids(self) -> list[int]:
        """The processes that this host started, directly or not: no other has its LAKEMOUNT_HOME."""
        mark, found = os.fsencode(f"LAKEMOUNT_HOME={self.home}"), []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if mark in Path("/proc", pid, "environ").read_bytes().split(b"\0"):
                    found.append(int(pid))
        return found

    def log(self) -> str:
        logs = [*self.folder.glob("daemon.log"), *self.home.glob("*.log"), *self.home.glob("*/*.log")]
        return "".join(log.read_text(errors="replace") for log in logs)

    def secret(self, scope: str, key: str, value: str) -> str:
        """Stores a secret, and returns the reference to it."""
        if scope not in self._scopes:
            self.run("secrets", "create-scope", scope)
            self._scopes.add(scope)
        self.run("secrets", "put-secret", scope, key, stdin=value)
        return f"{{{{secrets/{scope}/{key}}}}}"

    def mount(
        self,
        container: Container,
        *options: str,
        name: str = "data",
        folder: str = "",
        config: dict[str, str] | None = None,
    ) -> Mount:
        """Mounts the container, or a folder of it, at /mnt/NAME. With no `config` it uses the account's key."""
        if config is None:
            config = {container.key_setting: self.secret("test", container.account.name, container.account.key)}
        settings = [word for key, value in config.items() for word in ("--config", f"{key}={value}")]
        source = container.source + folder
        self.run("mount", source, f"/mnt/{name}", "--endpoint", container.endpoint, *settings, *options)
        return Mount(self, container, self.root / "mnt" / name, "--write-back" in options)

    def parked(self) -> list[dict[str, Any]]:
        """What `recover` offers."""
        return list(self.json("recover", "list"))

    def peak_memory(self) -> int:
        assert self.process
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def mount_points(self) -> list[Path]:
        return mounted_under(self.root)

    def close(self) -> None:
        """Leaves no process, mount or file."""
        self.kill()
        unmount_under(self.folder)
        assert not mounted_under(self.folder), "a mount would not go"
        make_removable(self.folder)
        shutil.rmtree(self.folder)


@dataclass
class Mount:
    host: Host
    container: Container
    path: Path
    write_back: bool

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def settle(self) -> Container:
        """The container, once it must hold every change: at once by default, and after `sync` under write-back."""
        if self.write_back:
            self.host.run("sync")
        return self.container

    @contextlib.contextmanager
    def refuses(self, *codes: int) -> Iterator[None]:
        """The block must fail with one of these errnos. Write-back may accept it, and then `sync` must fail."""
        try:
            yield
        except OSError:
            with fails_with(*codes):
                raise
        else:
            assert self.write_back, "it seemed to succeed"
            self.host.run("sync", status=1)


def _has_ended(pid: int) -> bool:
    try:
        return os.listdir(f"/proc/{pid}/task") == [str(pid)] and ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True
