"""Where the built programs are, and small helpers that many tests share."""

import contextlib
import ctypes
import errno
import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

KIB, MIB, GIB = 2**10, 2**20, 2**30

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("LAKEMOUNT_TOOLS", REPOSITORY / ".tools"))
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))
LAKEMOUNT = Path(os.environ.get("LAKEMOUNT_BINARY", TARGET / "debug" / "lakemount"))
TEST_SERVER = TARGET / "debug" / "testserver"


def eventually(holds: Callable[[], object], seconds: float = 15) -> bool:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


@contextlib.contextmanager
def fails_with(*codes: int) -> Iterator[None]:
    """The block must raise one of these errnos."""
    wanted = " or ".join(errno.errorcode[code] for code in codes)
    try:
        yield
    except OSError as error:
        assert error.errno in codes, f"expected {wanted}, got {error}"
    else:
        raise AssertionError(f"expected {wanted}, but it succeeded")


@contextlib.contextmanager
def doomed(path: Path, flags: int = os.O_RDWR) -> Iterator[int]:
    """A descriptor whose `close` may fail, because the test is about to break something."""
    descriptor = os.open(path, flags, 0o644)
    try:
        yield descriptor
    finally:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)


def patch(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def rename_no_replace(source: Path, destination: Path) -> None:
    here, no_replace = -100, 1
    if ctypes.CDLL(None, use_errno=True).renameat2(here, bytes(source), here, bytes(destination), no_replace):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def copy_file_range(source: int, destination: int, size: int, offset: int = 0) -> int:
    """Copies the source's first bytes to `offset`, and counts them. Portable builds of Python lack the call."""
    call = ctypes.CDLL(None, use_errno=True).copy_file_range
    done, at = ctypes.c_int64(0), ctypes.c_int64(offset)
    while count := call(
        source, ctypes.byref(done), destination, ctypes.byref(at), ctypes.c_size_t(size - done.value), 0
    ):
        if count < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return done.value


def sh(script: str, cwd: Path) -> str:
    """Runs a bash script that must succeed, and returns what it printed."""
    command = ["bash", "-euo", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"exit {done.returncode}: {done.stdout[-1000:]}{done.stderr[-2000:]}"
    return done.stdout


def noise(size: int, seed: object = 0) -> bytes:
    return random.Random(str(seed)).randbytes(size)


def tree(folder: Path) -> dict[str, bytes]:
    """The relative path and content of every file beneath a folder. Unlike `os.walk`, it hides no error."""
    found: dict[str, bytes] = {}
    for path in folder.iterdir():
        if path.is_dir():
            found |= {f"{path.name}/{name}": data for name, data in tree(path).items()}
        else:
            found[path.name] = path.read_bytes()
    return found


def mounted_under(folder: Path) -> list[Path]:
    points = (line.split(b" ")[1] for line in Path("/proc/mounts").read_bytes().splitlines())
    paths = (Path(os.fsdecode(point.decode("unicode_escape").encode("latin-1"))) for point in points)
    return [path for path in paths if path.is_relative_to(folder)]


def unmount_under(folder: Path) -> None:
    points = mounted_under(folder)[::-1]
    if os.geteuid() != 0:
        for point in points:
            subprocess.run(["fusermount3", "-uz", point], capture_output=True)
    elif points:
        subprocess.run(["umount", "--lazy", "--no-canonicalize", *points], capture_output=True)


def make_removable(folder: Path) -> None:
    """Clears the immutable flag, which a bare mount point carries."""
    subprocess.run(["chattr", "-Rf", "-i", folder], capture_output=True)


def install(script: str) -> None:
    """Runs a line with the functions of scripts/tools, for what only one test needs."""
    subprocess.run(["bash", "-euc", f"source scripts/tools; {script}"], cwd=REPOSITORY, check=True)
