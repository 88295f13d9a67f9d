"""The service is gone for longer than every retry: calls end, other mounts carry on, and all heals unaided."""

import contextlib
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from errno import EIO

import pytest

from harness import MIB, Account, Container, append, eventually, fails_with, noise
from harness.link import Link

BOUND_SECONDS = 120


CALLS = {
    "read": lambda folder: (folder / "f").read_bytes(),
    "list": os.listdir,
    "create": lambda folder: (folder / "new").write_bytes(b"new"),
    "append": lambda folder: append(folder / "f", b"more"),
    "mkdir": lambda folder: (folder / "sub").mkdir(),
    "rename": lambda folder: (folder / "f").rename(folder / "g"),
    "unlink": lambda folder: (folder / "f").unlink(),
}


def seconds_to_fail(call, *args):
    began = time.monotonic()
    with fails_with(EIO):
        call(*args)
    return round(time.monotonic() - began)


def write_and_close(descriptor, data):
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


@pytest.mark.long
@pytest.mark.timeout(0)
@pytest.mark.parametrize("silently", [False, True], ids=["refused", "silent"])
def test_an_outage_is_bounded_contained_and_heals(server, host, new_host, flat, lake, pytestconfig, silently):
    files = {f"{name}/f": b"old" for name in [*CALLS, "interrupted", "large"]}
    flat.put_all(files)
    with contextlib.closing(Link(server.port)) as link, ThreadPoolExecutor(32) as pool:
        far = Container(Account(flat.account.name, f"http://127.0.0.1:{link.port}/{flat.account.name}"), flat.name)
        # With an hour's freshness the calls get past their lookups, and fail in their own requests.
        cold, warm = host.mount(far, name="cold"), host.mount(far, "--freshness", "1h", name="warm")
        behind = host.mount(far, "--write-back", "--freshness", "1h", name="behind")
        other, late = host.mount(lake, name="other"), new_host().start().mount(far)
        late.host.stop()
        for name in files:
            (warm / name).stat()
        os.listdir(behind.path)
        large = os.open(warm / "large/f", os.O_WRONLY | os.O_TRUNC)

        link.cut(silently)
        began = time.monotonic()
        try:
            calls = {
                f"{m.path.name} {n}": pool.submit(seconds_to_fail, call, m / n)
                for n, call in CALLS.items()
                for m in ([cold] if n == "list" else [cold, warm])
            }
            calls["large write"] = pool.submit(seconds_to_fail, write_and_close, large, noise(160 * MIB))
            (behind / "unsent").write_bytes(b"kept")
            calls["write-back fsync"] = pool.submit(seconds_to_fail, fsync, behind / "unsent")
            with subprocess.Popen(["cat", warm / "interrupted/f"]) as reader:
                time.sleep(1)
                reader.send_signal(signal.SIGINT)
                assert reader.wait(5) == -signal.SIGINT
            assert late.host.start().json("status")["mounts"][0]["health"] == "down"
            slowest = 0
            while not all(call.done() for call in calls.values()) or (
                time.monotonic() < began + pytestconfig.getoption("--outage-seconds")
            ):
                stuck = [name for name, call in calls.items() if not call.done()]
                assert not stuck or time.monotonic() < began + BOUND_SECONDS, f"still waiting: {stuck}"
                at, data = time.monotonic(), noise(6 * MIB, time.monotonic())
                (other / "f").write_bytes(data)
                slowest = max(slowest, time.monotonic() - at)
                assert lake.get("f") == data
                time.sleep(1)
            assert {name: call.exception() for name, call in calls.items() if call.exception()} == {}
            print("seconds to fail:", {name: call.result() for name, call in calls.items()})
            print(f"the other mount's slowest write: {slowest:.1f} s")
            assert slowest < 10, "the other mount waited for the dead one"
            health = {mount["mount_point"][5:]: mount["health"] for mount in host.json("status")["mounts"]}
            assert health == dict.fromkeys(["cold", "warm", "behind"], "unreachable") | {"other": "ok"}
        finally:
            link.mend()

        mended = time.monotonic()
        assert eventually(lambda: flat.get("unsent") == b"kept" and (late / "read/f").exists(), BOUND_SECONDS)
        print(f"healed after {time.monotonic() - mended:.0f} s")
        assert flat.files() == files | {"unsent": b"kept"}, "a call that failed took effect"
        for name, call in CALLS.items():
            call(warm / name)
        assert (cold / "append/f").read_bytes() == flat.get("append/f") == b"oldmore"


def test_a_silent_accounts_upload_holds_up_no_other_mounts(server, new_host, flat, lake):
    host = new_host().configure(memory="64MiB").start()
    dead, alive = host.mount(flat), host.mount(lake, name="alive")
    server.fail("stall", operation="PutBlock", path="stuck", times=1000)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit((dead / "stuck").write_bytes, noise(40 * MIB))
        try:
            assert eventually(lambda: server.faults_left() < 1000)
            time.sleep(0.5)
            pool.submit((alive / "f").write_bytes, noise(6 * MIB)).result(15)
        finally:
            server.heal()
        stuck.result()
    assert lake.get("f") == noise(6 * MIB)


def fsync(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
