"""`kill -9` at random moments of a mixed write load loses no acknowledged byte and publishes no partial file."""

import itertools
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import KIB, MIB, append, eventually, patch, tree


class Writer:
    """Changes the files in a folder of its own, and knows the two states in which a crash may leave them."""

    def __init__(self, mount, name, seed):
        self.name, self.root, self.rng = name, mount / name, random.Random(f"{seed} {name}")
        self.acknowledged, self.attempted, self.last_step = {}, {}, ""
        self.folder, self.whole_versions, self.steps = "d0", set(), 0
        (self.root / self.folder).mkdir(parents=True)

    def data(self):
        return self.rng.randbytes(self.rng.randrange(self.rng.choices([2, 9 * KIB, MIB, 20 * MIB], [4, 40, 5, 1])[0]))

    def plan(self):
        """The next call, and the files as they will be after it."""
        files, rng = dict(self.acknowledged), self.rng
        name, other = (f"{self.folder}/f{n}" for n in rng.sample(range(4), 2))
        path, old, data = self.root / name, files.get(name), self.data()
        kinds = ["write", "append", "synced", "patch", "rename", "unlink", "rename_folder"]
        kind = "write" if old is None or len(old) > 20 * MIB else rng.choices(kinds, [3, 3, 1, 2, 2, 1, 1])[0]
        self.last_step = f"{kind} {name} {other} {len(data)}"
        match kind:
            case "write":
                return lambda: path.write_bytes(data), files | {name: data}
            case "append":
                return lambda: append(path, data), files | {name: old + data}
            case "synced":
                return lambda: append_and_sync(path, data), files | {name: old + data}
            case "patch":
                at = rng.randrange(len(old) + 1)
                return lambda: patch(path, at, data), files | {name: old[:at] + data + old[at + len(data) :]}
            case "rename":
                files[other] = files.pop(name)
                return lambda: path.rename(self.root / other), files
            case "unlink":
                del files[name]
                return path.unlink, files
        self.folder = f"d{self.steps + 1}"
        moved = {f"{self.folder}/{name.split('/')[1]}": data for name, data in files.items()}
        return lambda: path.parent.rename(self.root / self.folder), moved

    def write_until(self, killed):
        self.whole_versions = set(map(hash, self.acknowledged.values()))
        while not killed.is_set():
            step, self.attempted = self.plan()
            self.whole_versions |= set(map(hash, self.attempted.values()))
            self.steps += 1
            try:
                step()
            except OSError:
                if killed.is_set():
                    return
                raise
            self.acknowledged = self.attempted

    def stored(self, store):
        return {name.split("/", 1)[1]: data for name, data in store.files(f"{self.name}/").items()}

    def check_nothing_partial(self, store):
        partial = [name for name, data in self.stored(store).items() if hash(data) not in self.whole_versions]
        assert partial == [], self.last_step

    def check_recovered(self, store):
        stored = self.stored(store)
        seen, *allowed = map(summary, (stored, self.acknowledged, self.attempted))
        assert seen in allowed, self.last_step
        assert summary(tree(self.root)) == seen
        self.acknowledged = self.attempted = stored
        (self.folder,) = os.listdir(self.root)


def append_and_sync(path, data):
    with path.open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def summary(files):
    return {name: (len(data), hash(data)) for name, data in files.items()}


def crash_repeatedly(server, mount, kills, seed):
    rng, host, store = random.Random(seed), mount.host, mount.container
    writers = [Writer(mount, f"w{n}", seed) for n in range(3)]
    server.model(read_ms=1, write_ms=3, slow=0.1)
    for kill in itertools.count():
        # On a busy machine less is written between kills, so it takes more of them.
        if kill >= kills and sum(writer.steps for writer in writers) > 3 * kills:
            break
        assert kill < 10 * kills, "the load hardly ran"
        print(f"--- kill {kill}")
        killed = threading.Event()
        with ThreadPoolExecutor() as pool:
            running = [pool.submit(writer.write_until, killed) for writer in writers]
            time.sleep(rng.uniform(0.02, 0.4))
            killed.set()
            host.process.kill()
            host.kill()
            for outcome in running:
                outcome.result()
        assert eventually(lambda: server.in_flight() == 0)
        for writer in writers:
            writer.check_nothing_partial(store)
        host.start()
        if rng.random() < 0.2:
            # Once more, in the middle of the replay.
            host.restart(crash=True)
        host.run("sync")
        for writer in writers:
            writer.check_recovered(store)


STEPS = {
    "create": lambda root: (root / "d/new").write_bytes(b"new"),
    "overwrite": lambda root: (root / "d/small").write_bytes(b"new"),
    "append_small": lambda root: append(root / "d/small", b"more"),
    "append_large": lambda root: append(root / "d/large", b"more"),
    "patch_large": lambda root: patch(root / "d/large", 5 * MIB, b"patch"),
    "replace": lambda root: (root / "d/small").rename(root / "d/large"),
    "unlink": lambda root: (root / "d/small").unlink(),
    "rename_folder": lambda root: (root / "d").rename(root / "e"),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_replay_recognises_a_request_that_took_effect_unheard(server, host, store, scratch, step):
    """The daemon dies between each writing request of the step in turn and its reply."""
    host.mount(store, "--write-back", "--freshness", "0s")
    sizes = {"d/small": 100, "d/large": 10 * MIB}
    for skip in itertools.count():
        root, local = host.root / f"mnt/data/{skip}", scratch / f"local{skip}"
        server.seed(store, {f"{skip}/{name}": size for name, size in sizes.items()})
        shutil.copytree(root, local)
        host.run("cache", "evict", "/mnt/data")
        STEPS[step](local)
        server.fail("stall_reply", writes=True, skip=skip)
        with ThreadPoolExecutor() as pool:
            done = pool.submit(lambda root=root: (STEPS[step](root), host.run("sync", status=None)))
            assert eventually(lambda done=done: done.done() or server.faults_left() == 0)
            if server.faults_left():
                break
            time.sleep(0.05)
            host.kill()
        server.heal()
        host.start().run("sync")
        assert summary(store.files(f"{skip}/")) == summary({f"{skip}/{n}": data for n, data in tree(local).items()})
    assert skip > 0


def test_a_few_crashes_lose_nothing(server, mount, pytestconfig):
    crash_repeatedly(server, mount, 6, pytestconfig.getoption("--seed"))


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_many_crashes_lose_nothing(server, mount, pytestconfig):
    crash_repeatedly(server, mount, pytestconfig.getoption("--kills"), pytestconfig.getoption("--seed"))


def test_a_daemon_that_is_killed_while_it_notifies_the_kernel_can_be_started_again(server, host, flat):
    """The notice waits for the folder's lock, which a call holds that waits for the daemon."""
    flat.put_all({"d/f": b"1", "d/stuck": b"2"})
    mount = host.mount(flat, "--freshness", "1h")
    (mount / "d/f").read_bytes()
    server.fail("stall", writes=True, path="stuck", times=1000)
    with ThreadPoolExecutor() as pool:
        removing = pool.submit((mount / "d/stuck").unlink)
        assert eventually(lambda: server.faults_left() < 1000)
        config = f"{flat.key_setting}={flat.account.key}"
        pool.submit(
            host.run, "fs", "rm", flat.source + "d/f", "--config", config, "--endpoint", flat.endpoint, status=None
        )
        threads = Path(f"/proc/{host.process.pid}/task")
        assert eventually(
            lambda: (
                any("State:\tD" in path.read_text() for path in threads.glob("*/status")) and flat.get("d/f") is None
            )
        )
        host.process.kill()
        try:
            assert eventually(lambda: "State:\tZ" in (threads.parent / "status").read_text())
            host.run("start")
            assert removing.exception(15) is not None
        finally:
            server.heal()
    (mount / "new").write_bytes(b"3")
    assert flat.get("new") == b"3"
