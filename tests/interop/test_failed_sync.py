"""A sync that fails in the real kernel: ext4 on a loop file whose tmpfs fills. It needs root."""

import re
import subprocess

import pytest

from mounts import private_mounts
from processes import PATIENCE, eventually

LARGE = "x" * 100_000


class Disk:
    def __init__(self, mounts):
        self.enter, self.shell = mounts.enter, mounts.shell

    def fill(self):
        """Free blocks, which `fstrim` made holes, cannot be written from now on. Those of ext4's own metadata can."""
        self.shell("! cat /dev/zero >backing/filler")

    def free(self):
        self.shell("rm backing/filler")

    def remount(self):
        self.shell("umount disk; mount -o loop backing/image disk")


@pytest.fixture
def disk(site):
    with private_mounts(site) as mounts:
        disk = Disk(mounts)
        disk.shell("""
            mkdir backing disk
            mount -t tmpfs -o size=80m tmpfs backing
            truncate -s 64m backing/image
            mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 backing/image
            fallocate -l 64m backing/image
            mount -o loop backing/image disk
            fstrim disk
        """)
        yield disk


class Node:
    def __init__(self, site, disk):
        self.site, self.disk, self.address = site, disk, site.address()
        self.journal = [site.tidegate, "--endpoint", self.address, "journal"]
        self.start()

    def start(self):
        argv = [self.site.tidegate, "serve", "journal", "--listen", self.address, "--data-dir", "disk/node"]
        self.server = self.site.start(self.address, *self.disk.enter, *argv)
        eventually("a leader", lambda: self.site.run(*self.journal, "list", check=False).returncode == 0)

    def run(self, *words):
        return self.site.run(*self.journal, *words).stdout.split()

    def ends_on_a_failed_sync_of(self, suffix):
        assert self.server.process.wait(PATIENCE) == 1
        assert re.search(rf"cannot sync \S+\.{suffix}", self.server.log.read_text())


def test_what_is_acknowledged_after_a_failed_sync_of_the_log_outlasts_a_remount(site, disk):
    node = Node(site, disk)
    node.run("append", "j", "--create", "before")
    disk.fill()
    with subprocess.Popen([*node.journal, "append", "j", LARGE], env=site.environment) as unanswered:
        node.ends_on_a_failed_sync_of("log")
        unanswered.kill()
    disk.free()

    node.start()
    node.run("append", "j", "after")
    shown = node.run("read", "j")
    assert (shown[0], shown[-1]) == ("before", "after")
    node.server.kill()
    disk.remount()
    node.start()
    assert node.run("read", "j") == shown


def test_a_segment_whose_sync_failed_is_whole_after_the_next_checkpoint(site, disk):
    node = Node(site, disk)
    node.run("append", "j", "--create", LARGE)
    disk.fill()
    # A stop makes a checkpoint.
    node.server.process.terminate()
    node.ends_on_a_failed_sync_of("seg")
    disk.free()

    node.start()
    node.server.process.terminate()
    assert node.server.process.wait(PATIENCE) == 0
    disk.remount()
    node.start()
    assert node.run("read", "j") == [LARGE]
