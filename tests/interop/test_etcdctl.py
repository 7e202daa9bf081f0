"""The real etcdctl, through the gateway, against an etcd that has no reflection."""

import subprocess

from processes import eventually


def test_put_get_and_watch(site):
    gateway = site.up("--backend", site.etcd().address)
    etcdctl = ["etcdctl", f"--endpoints={gateway.address}"]
    eventually("a first put", lambda: site.run(*etcdctl, "put", "tide", "low", check=False).stdout == "OK\n")
    assert site.run(*etcdctl, "get", "tide").stdout == "tide\nlow\n"

    with subprocess.Popen([*etcdctl, "watch", "--rev=1", "tide"], stdout=subprocess.PIPE, text=True) as watch:
        try:
            assert [watch.stdout.readline() for _ in range(3)] == ["PUT\n", "tide\n", "low\n"]
            site.run(*etcdctl, "put", "tide", "high")
            assert [watch.stdout.readline() for _ in range(3)] == ["PUT\n", "tide\n", "high\n"]
        finally:
            watch.kill()
