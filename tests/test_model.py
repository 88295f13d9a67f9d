"""Random operations on two mounts and by an outside writer, with restarts, checked against a local folder.

Each operation runs on the mount and on the local folder, and the two must give the same result or errno.
One actor works at a time. The names are few, so that operations collide.
"""

import errno
import itertools
import os
import random
import shutil
import stat
import time

import pytest

from harness import KIB, MIB, copy_file_range, rename_no_replace

NAMES = ["a", "b", "a.b"]
SET_TIMES = range(10**9, 10**9 + 1000)
FRESHNESS_MS = 100


def describe(path):
    """All that both sides must agree on about one name."""
    found = path.lstat()
    if stat.S_ISLNK(found.st_mode):
        return "link", os.readlink(path)
    xattrs = {key: os.getxattr(path, key) for key in os.listxattr(path)}
    if stat.S_ISDIR(found.st_mode):
        return "folder", oct(found.st_mode), xattrs, sorted(os.listdir(path))
    mtime = int(found.st_mtime) if int(found.st_mtime) in SET_TIMES else "recent"
    return "file", oct(found.st_mode), xattrs, mtime, found.st_size, hash(path.read_bytes())


def everything(root):
    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


class Side:
    """A root, and the descriptors that are open beneath it. Each public method is an operation."""

    def __init__(self, root, is_model=False):
        self.root, self.is_model, self.descriptors = root, is_model, {}

    def attempt(self, operation, arguments):
        try:
            return getattr(self, operation)(*arguments)
        except OSError as error:
            return errno.errorcode[error.errno]

    def open(self, slot, name, flags):
        self.close(slot)
        self.descriptors[slot] = os.open(self.root / name, flags | os.O_RDWR | os.O_NOFOLLOW, 0o644)

    def close(self, slot):
        if slot in self.descriptors:
            os.close(self.descriptors.pop(slot))

    def write(self, slot, offset, size, seed):
        return os.pwrite(self.descriptors[slot], random.Random(seed).randbytes(size), offset)

    def read(self, slot, offset, size):
        return os.fstat(self.descriptors[slot]).st_size, hash(os.pread(self.descriptors[slot], size, offset))

    def resize(self, slot, size):
        # File systems differ on whether a truncation to the same size moves the time.
        if os.fstat(self.descriptors[slot]).st_size != size:
            os.ftruncate(self.descriptors[slot], size)

    def copy_range(self, slot, source, offset, size):
        return copy_file_range(self.descriptors[source], self.descriptors[slot], size, offset)

    def fsync(self, slot):
        os.fsync(self.descriptors[slot])

    def put(self, name, flags, size, seed):
        self.open("brief", name, os.O_CREAT | flags)
        self.write("brief", 0, size, seed)
        self.close("brief")

    def look(self, name):
        return describe(self.root / name)

    def mkdir(self, name):
        os.mkdir(self.root / name, 0o755)

    def rmdir(self, name):
        os.rmdir(self.root / name)

    def unlink(self, name):
        os.unlink(self.root / name)

    def rename(self, name, to):
        os.rename(self.root / name, self.root / to)

    def rename_no_replace(self, name, to):
        rename_no_replace(self.root / name, self.root / to)

    def link(self, name, to):
        os.link(self.root / name, self.root / to, follow_symlinks=False)
        if self.is_model:
            os.unlink(self.root / to)
            shutil.copy2(self.root / name, self.root / to, follow_symlinks=False)

    def symlink(self, name):
        os.symlink("nowhere", self.root / name)

    def chmod(self, name, mode):
        os.chmod(self.root / name, mode)

    def utime(self, name, seconds):
        os.utime(self.root / name, (seconds, seconds))

    def setxattr(self, name, value):
        os.setxattr(self.root / name, "user.x", value)


class Run:
    def __init__(self, seed, mounts, folder):
        self.rng, self.mounts, self.store = random.Random(seed), mounts, mounts[0].container
        self.model, self.history = Side(folder, is_model=True), []

    def name(self, exists=0.8):
        """A name that exists, or else one inside a folder that does."""
        paths = sorted(self.model.root.rglob("*"))
        if not paths or self.rng.random() > exists:
            parents = [path for path in paths if path.is_dir() or self.rng.random() < 0.05]
            shallow = [path for path in parents if len(path.relative_to(self.model.root).parts) < 3]
            paths = [parent / name for parent in [self.model.root, *shallow] for name in NAMES]
        return str(self.rng.choice(paths).relative_to(self.model.root))

    def size(self):
        return self.rng.randrange(self.rng.choices([2, 100, 9 * KIB, 300 * KIB, 10 * MIB], [6, 12, 12, 6, 1])[0])

    def operation(self):
        rng, name, size, seed = self.rng, self.name, self.size, self.rng.getrandbits(16)
        flags = [0, os.O_APPEND, os.O_TRUNC, os.O_EXCL]
        choices = [
            (8, "put", name(0.5), rng.choice(flags), size(), seed),
            (5, "open", rng.randrange(3), name(), rng.choice(flags) | os.O_CREAT),
            (4, "look", name()),
            (3, "mkdir", name(0.1)),
            (2, "rmdir", name()),
            (3, "unlink", name()),
            (6, "rename", name(0.95), name(0.4)),
            (1, "rename_no_replace", name(), name(0.3)),
            (1, "link", name(), name(0.2)),
            (1, "symlink", name(0.1)),
            (2, "chmod", name(), rng.choice([0o700, 0o755, 0o744])),
            (2, "utime", name(), rng.choice(SET_TIMES)),
            (1, "setxattr", name(), b"%d" % seed),
        ]
        if slots := sorted(self.model.descriptors):
            slot = rng.choice(slots)
            choices += [
                (6, "write", slot, size(), size(), seed),
                (4, "read", slot, size(), size()),
                (2, "resize", slot, size()),
                (2, "copy_range", slot, rng.choice(slots), size(), size()),
                (2, "fsync", slot),
                (2, "close", slot),
            ]
        _, operation, *arguments = rng.choices(choices, [choice[0] for choice in choices])[0]
        return operation, arguments

    def use(self, mount):
        side = Side(mount.path)

        def both(operation, arguments):
            self.history.append(f"{mount.host.folder.name}: {operation} {arguments}")
            wanted = self.model.attempt(operation, arguments)
            self.history[-1] += f" -> {wanted}"
            assert side.attempt(operation, arguments) == wanted

        try:
            for _ in range(self.rng.randrange(1, 40)):
                both(*self.operation())
            for slot in sorted(self.model.descriptors):
                both("close", [slot])
        finally:
            for slot in list(side.descriptors):
                side.attempt("close", [slot])
        if self.rng.random() < 0.25:
            crash = self.rng.random() < 0.7
            self.history.append(f"{mount.host.folder.name}: restart, crash={crash}")
            mount.host.restart(crash)
        if self.rng.random() < 0.5:
            self.history.append(f"{mount.host.folder.name}: look at everything")
            assert everything(mount.path) == everything(self.model.root)

    def write_outside(self):
        name, data = self.name(0.6), self.rng.randbytes(self.size())
        path = self.model.root / name
        if path.is_dir() or not path.parent.is_dir():
            return
        existed = os.path.lexists(path)
        path.unlink(missing_ok=True)
        if existed and self.rng.random() < 0.3:
            self.history.append(f"outside: delete {name}")
            self.store.delete(name)
        else:
            self.history.append(f"outside: put {name}, {len(data)} bytes")
            path.write_bytes(data)
            path.chmod(0o644)
            self.store.put(name, data)

    def hand_over(self, mount):
        self.history.append(f"{mount.host.folder.name}: sync")
        mount.host.run("sync")
        paths = {str(path.relative_to(self.model.root)): path for path in self.model.root.rglob("*")}
        assert self.store.names() == sorted(paths)
        files = {name: path for name, path in paths.items() if not path.is_dir()}
        wanted = {name: b"nowhere" if path.is_symlink() else path.read_bytes() for name, path in files.items()}
        assert [name for name, data in self.store.files().items() if data != wanted.get(name)] == []
        if len(self.mounts) > 1:
            for _ in range(self.rng.randrange(3)):
                self.write_outside()
            time.sleep(FRESHNESS_MS / 1000)

    def go(self, turns):
        try:
            for _ in range(turns):
                mount = self.rng.choice(self.mounts)
                for _ in range(self.rng.randrange(1, 4)):
                    self.use(mount)
                self.hand_over(mount)
        except BaseException:
            print("--- the last operations", *self.history[-120:], sep="\n")
            raise


CROWDS = {
    "alone": ["1h"],
    "shared": [f"{FRESHNESS_MS}ms", "0s"],
    "flaky": [f"{FRESHNESS_MS}ms", "0s"],
}


@pytest.fixture(params=CROWDS)
def run_seed(request, server, new_host, store, mode, scratch):
    """Runs one seed on a container and hosts of its own."""

    def run_seed(seed, turns):
        print(f"--- seed {seed}")
        server.heal()
        container, folder = store.account.new_container(), scratch / f"model{seed}"
        folder.mkdir()
        mounts = [new_host().start().mount(container, *mode, "--freshness", age) for age in CROWDS[request.param]]
        faults = {"busy": 0.005, "cut": 0.005, "lost_reply": 0.005, "empty_page": 0.1, "page_size": 2}
        server.model(write_ms=2, slow=0.1, **(faults if request.param == "flaky" else {}))
        Run(seed, mounts, folder).go(turns)
        for mount in mounts:
            mount.host.stop()
            shutil.rmtree(mount.host.home / "cache")
        container.sdk.delete_container()
        shutil.rmtree(folder)

    return run_seed


def test_mounts_agree_with_a_local_folder(run_seed, pytestconfig):
    run_seed(pytestconfig.getoption("--seed"), turns=6)


@pytest.mark.long
@pytest.mark.timeout(0)
def test_mounts_agree_with_a_local_folder_for_long(run_seed, pytestconfig):
    deadline = time.monotonic() + pytestconfig.getoption("--model-seconds")
    seeds = itertools.count(pytestconfig.getoption("--seed"))
    while time.monotonic() < deadline:
        run_seed(next(seeds), turns=20)
