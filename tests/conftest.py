"""Fixtures. A test gets fresh containers, hosts and a test server; Azurite is shared by the session."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import Host, Namespace, Server  # noqa: E402
from harness.azurite import run_azurite  # noqa: E402
from harness.certificate import Certificate  # noqa: E402
from harness.support import make_removable, mounted_under, unmount_under  # noqa: E402

# A background job inherits an ignored SIGINT, and would pass that on to the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that take minutes")
    parser.addoption("--seed", type=int, default=1, help="for the random tests")
    parser.addoption("--model-seconds", type=float, default=60, help="length of each long model test")
    parser.addoption("--kills", type=int, default=200, help="crashes in each long crash test")
    parser.addoption("--soak-seconds", type=float, default=900, help="length of each soak")
    parser.addoption("--outage-seconds", type=float, default=90, help="least length of each outage")
    parser.addoption("--fuzz-seconds", type=int, default=180, help="for each parser")
    parser.addoption("--scale", type=float, default=1, help="share of the full size, for the tests of scale")
    parser.addoption("--fsx-operations", type=int, default=100_000, help="length of each fsx run")


def pytest_configure():
    # So that a run which is cut short, as by `timeout`, still removes its mounts and daemons.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_runtest_setup(item):
    if os.geteuid() != 0 and (item.get_closest_marker("root") or "namespace" in item.fixturenames):
        pytest.skip("needs root")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("certificate"))


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with run_azurite(tmp_path_factory.mktemp("azurite")) as account:
        yield account


@pytest.fixture(scope="session")
def azurite_tls(tmp_path_factory, certificate):
    with run_azurite(tmp_path_factory.mktemp("azurite"), certificate) as account:
        yield account


@pytest.fixture
def server(certificate):
    with contextlib.closing(Server(certificate)) as server:
        yield server


@pytest.fixture
def container(azurite):
    """An empty container on Azurite."""
    container = azurite.new_container()
    yield container
    container.sdk.delete_container()


@pytest.fixture
def flat(server):
    """An empty container in the test server's flat account."""
    return server.account().new_container()


@pytest.fixture
def lake(server):
    """An empty container in the test server's hierarchical account."""
    return server.account(hierarchical=True).new_container()


@pytest.fixture(params=["flat", "lake"])
def store(request):
    """Each kind of account in turn. Parametrize it indirectly with "container" for Azurite."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["default", "write-back"])
def mode(request):
    """The mount options of each mode in turn."""
    return ["--write-back"] if request.param == "write-back" else []


@pytest.fixture
def scratch():
    """Like `tmp_path`, but short enough for a socket, open to other users, and free of mounts when removed."""
    folder = Path(tempfile.mkdtemp(prefix="lakemount-test-"))
    folder.chmod(0o755)
    yield folder
    unmount_under(folder)
    assert not mounted_under(folder)
    make_removable(folder)
    shutil.rmtree(folder)


@pytest.fixture
def namespace(scratch):
    with contextlib.closing(Namespace(scratch)) as namespace:
        yield namespace


@pytest.fixture
def new_host(request, scratch, certificate):
    """Makes hosts, not yet started, that trust the test certificate. `new_host(namespace)` uses the real /mnt."""
    hosts = []

    def new_host(namespace=None):
        hosts.append(Host(scratch / f"host{len(hosts)}", namespace))
        hosts[-1].env["SSL_CERT_FILE"] = str(certificate.authority)
        return hosts[-1]

    # The time limit's signal cannot reach a test that is stuck in a call to a daemon, until that daemon dies.
    marker = request.node.get_closest_marker("timeout")
    limit = marker.args[0] if marker else float(request.config.getini("timeout"))
    watchdog = threading.Timer(limit + 2, lambda: [host.kill() for host in hosts])
    if limit:
        watchdog.start()
    yield new_host
    watchdog.cancel()
    logs = [host.log() for host in hosts]
    with contextlib.ExitStack() as stack:
        for host, log in zip(hosts, logs, strict=True):
            print(f"--- log of {host.folder.name}\n{log[-6000:]}")
            stack.callback(host.close)
    assert not any("panicked at" in log for log in logs), "a daemon panicked"


@pytest.fixture
def host(new_host):
    """A host whose daemon runs."""
    return new_host().start()


@pytest.fixture
def mount(host, store, mode):
    """An empty container, mounted: each kind of account in each mode."""
    return host.mount(store, *mode)


@pytest.fixture
def elsewhere(new_host):
    """Settles a mount, and returns the path of its container on a host that has never seen it."""
    return lambda mount: new_host().start().mount(mount.settle()).path
