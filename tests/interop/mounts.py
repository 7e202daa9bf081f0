"""Disks of a test's own. It needs root."""

import subprocess
from contextlib import contextmanager
from pathlib import Path


class Mounts:
    """A mount namespace, so that nothing is left behind however the test ends."""

    def __init__(self, site, holder):
        self.site = site
        # Put before a command, this runs it in the namespace.
        self.enter = ["nsenter", f"--mount=/proc/{holder}/ns/mnt", f"--wd=/proc/{holder}/cwd"]
        # The site's directory as the namespace sees it.
        self.directory = Path(f"/proc/{holder}/cwd")

    def shell(self, script):
        self.site.run(*self.enter, "sh", "-ec", script)


@contextmanager
def private_mounts(site):
    # The namespace lasts until this process's stdin is closed.
    argv = ["unshare", "--mount", "sh", "-c", "echo entered; exec cat"]
    with subprocess.Popen(argv, cwd=site.directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "this test needs root, to mount a disk"
        yield Mounts(site, holder.pid)
