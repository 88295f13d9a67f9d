"""A private mount namespace with a throwaway root, for tests of the real /mnt, /Volumes and /dbfs."""

import subprocess
import sys
from pathlib import Path

from harness.support import LAKEMOUNT, REPOSITORY, TOOLS

# No bind is recursive and the old root is let go, so that the namespace keeps no other test's mount alive.
SET_UP = """
new=$1 writable=$2
shift 2
mount -t tmpfs -o mode=755 throwaway "$new"
cd "$new"
mkdir -p mnt proc dev sys run var/tmp root home old
mkdir -m 1777 tmp
for path in /bin /sbin /lib* /usr /etc "$@"; do
    if [ -L "$path" ] && [ -z "${path%/*}" ]; then cp -P "$path" ".$path"; continue; fi
    mkdir -p ".$path"
    mount --bind -o ro "$path" ".$path"
done
mkdir -p ".$writable"
mount --bind "$writable" ".$writable"
mount --rbind /dev dev
mount --bind /sys sys
mount -t proc proc proc
pivot_root . old
umount --lazy /old
rmdir /old
echo ready
exec cat
"""


class Namespace:
    """Programs are there read-only, `writable` is shared with the machine, and all else vanishes at `close`."""

    def __init__(self, writable: Path) -> None:
        new_root = writable / "throwaway"
        new_root.mkdir()
        programs = sorted({REPOSITORY, TOOLS, LAKEMOUNT.parent, Path(sys.base_prefix), Path(sys.base_prefix).resolve()})
        command: list[str | Path] = ["unshare", "--mount", "--propagation=private", "bash", "-euc", SET_UP, "set-up"]
        self._holder = subprocess.Popen(
            [*command, new_root, writable, *programs], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self._holder.stdout and self._holder.stdout.readline() == "ready\n", "a namespace needs root"
        self.root = Path(f"/proc/{self._holder.pid}/root")
        """The namespace's `/` as seen from outside. An absolute symlink below it leads back out."""
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--mount", "--"]
        """Put before a command to run it inside."""

    def sh(self, script: str) -> str:
        """Runs a bash script that must succeed, and returns what it printed."""
        done = subprocess.run([*self.enter, "bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, f"exit {done.returncode}: {done.stdout[-1000:]}{done.stderr[-2000:]}"
        return done.stdout

    def close(self) -> None:
        self._holder.communicate()
