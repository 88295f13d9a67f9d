"""What the black-box tests stand on: servers, containers, hosts and mounts. `conftest.py` offers them as fixtures."""

from harness.account import Account, Container
from harness.host import Host, Mount
from harness.namespace import Namespace
from harness.server import Server, seeded
from harness.support import (
    GIB,
    KIB,
    MIB,
    append,
    copy_file_range,
    doomed,
    eventually,
    fails_with,
    noise,
    patch,
    rename_no_replace,
    sh,
    tree,
)

__all__ = [
    "GIB",
    "KIB",
    "MIB",
    "Account",
    "Container",
    "Host",
    "Mount",
    "Namespace",
    "Server",
    "append",
    "copy_file_range",
    "doomed",
    "eventually",
    "fails_with",
    "noise",
    "patch",
    "rename_no_replace",
    "seeded",
    "sh",
    "tree",
]
