"""Many threads race over a few names on one mount. No order is prescribed, but the end must be coherent."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from errno import EEXIST, EINVAL, EISDIR, ENOENT, ENOTDIR, ENOTEMPTY

import pytest

from harness import KIB, MIB, append, rename_no_replace, tree

LOST_A_RACE = {ENOENT, EEXIST, ENOTEMPTY, ENOTDIR, EISDIR, EINVAL}
FOLDERS = ["a", "b", "a/c", "b/c"]


def content(rng):
    size = rng.choices([512, 64 * KIB, 9 * MIB], [60, 20, 1])[0]
    return bytes([rng.randrange(1, 256)]) * size


def synced(path, data):
    with open(path, "ab", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())


def act(root, rng):
    file, other = (root / rng.choice(["", *FOLDERS]) / rng.choice("fg") for _ in range(2))
    folder, other_folder = (root / rng.choice(FOLDERS) for _ in range(2))
    actions = {
        "write": (4, lambda: file.write_bytes(content(rng))),
        "append": (3, lambda: append(file, content(rng))),
        "fsync": (1, lambda: synced(file, content(rng))),
        "truncate": (1, lambda: os.truncate(file, 0)),
        "read": (4, file.read_bytes),
        "chmod": (1, lambda: rng.choice([file, folder]).chmod(rng.choice([0o700, 0o755]))),
        "unlink": (2, file.unlink),
        "rename": (3, lambda: file.rename(other)),
        "no_replace": (1, lambda: rename_no_replace(file, other)),
        "link": (1, lambda: os.link(file, other)),
        "list": (2, lambda: [entry.stat() for entry in os.scandir(folder)]),
        "mkdir": (3, folder.mkdir),
        "rmdir": (1, folder.rmdir),
        "rename_folder": (1, lambda: folder.rename(other_folder)),
    }
    (name,) = rng.choices(list(actions), [weight for weight, _ in actions.values()])
    try:
        actions[name][1]()
    except OSError as error:
        assert error.errno in LOST_A_RACE, f"{name}: {error}"


def race(server, mount, elsewhere, seconds, seed):
    server.model(read_ms=1, write_ms=2, list_ms=2, slow=0.1)
    deadline = time.monotonic() + seconds

    def keep_acting(thread):
        rng = random.Random(f"{seed} {thread}")
        while time.monotonic() < deadline:
            act(mount.path, rng)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(keep_acting, range(6)))
    here = tree(mount.path)
    mount.host.run("sync")
    for view in (mount.container.files(), tree(elsewhere(mount))):
        assert sorted(view) == sorted(here)
        assert [name for name in here if view[name] != here[name]] == []


@pytest.mark.parametrize("seconds", [1.5, pytest.param(20, marks=pytest.mark.long)])
@pytest.mark.parametrize("freshness", ["0s", "1s"])
def test_racing_threads_never_conflict_with_their_own_host(
    server, host, store, mode, elsewhere, pytestconfig, freshness, seconds
):
    mount = host.mount(store, *mode, "--freshness", freshness)
    race(server, mount, elsewhere, seconds, pytestconfig.getoption("--seed"))


@pytest.mark.parametrize("kind", ["file", "symlink"])
def test_a_name_that_this_host_keeps_replacing_can_always_be_opened(server, host, store, mode, kind):
    mount = host.mount(store, *mode)
    name, drafts = mount.path / "current", [mount.path / f"draft{turn}" for turn in range(200)]
    versions = [b"a" * 100, b"b" * 100]
    for index, version in enumerate(versions):
        (mount.path / str(index)).write_bytes(version)
    for turn, draft in enumerate(drafts):
        if kind == "symlink":
            draft.symlink_to(str(turn % 2))
        else:
            draft.write_bytes(versions[turn % 2])
    drafts.pop().rename(name)

    def replace():
        with suppress(IndexError):
            while True:
                drafts.pop().rename(name)

    def keep_reading():
        while drafts:
            assert name.read_bytes() in versions

    server.model(read_ms=1, write_ms=1)
    with ThreadPoolExecutor(6) as pool:
        for job in [pool.submit(work) for work in 3 * [keep_reading, replace]]:
            job.result()
