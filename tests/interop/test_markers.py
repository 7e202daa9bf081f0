"""The markers of `run --each` give the commands that GNU parallel's do."""

import itertools
import os
import subprocess

import pytest

# None has a line break before its last slash, where parallel's {/} wrongly keeps a part of the directory.
AWKWARD = [
    *["a b.tar.gz", "dir.d/file", "/abs/x.y", "../up.txt", "~/x.y", "a/b/../c.d", "C:\\dir\\x.txt", "-n", "*.txt"],
    *['it\'s "quoted".$x', "`id`;$(id).sh", "{}.{.}", "{#}/{/}", "é/日本.語", "tab\t.t", " pad .x ", "line\nbreak.txt"],
    *["a.b\n", "dir/x.y\nz", os.fsdecode(b"latin\xe9.\xff")],
]
# Every short name of letters, dots and slashes.
SHORT = ["".join(name) for length in range(1, 6) for name in itertools.product("a./", repeat=length)]


def commands(site, program, names, arguments):
    """The arguments that each name gave."""
    stdin = b"".join(os.fsencode(name) + b"\0" for name in names)
    argv = [*program, "printf", "%s\\0", *arguments, "END"]
    done = subprocess.run(argv, input=stdin, cwd=site.directory, env=site.environment, capture_output=True, check=True)
    return dict(zip(names, done.stdout.split(b"END\0")[:-1], strict=True))


@pytest.mark.parametrize(
    "flags, names, arguments",
    [
        ([], AWKWARD + SHORT, ["{}", "{.}", "{/}", "{//}", "{/.}", "{#}"]),
        ([], AWKWARD, ["{//}/out-{#}/{/.}.bak", "{{}}", "{ }", "{..}", "{x}", "{./}", "{.}{.}"]),
        (["-I", "@@"], AWKWARD, [".b // {}", "@@", "<@@@@-@>", "{/.}"]),
    ],
)
def test_the_same_list_gives_the_same_commands(site, flags, names, arguments):
    ours = [site.tidegate, "run", "--endpoint", site.up().address, "--each", "-", "--null", *flags, "--"]
    theirs = ["parallel", "--will-cite", "--keep-order", "--quote", "--null", *flags]
    assert commands(site, ours, names, arguments) == commands(site, theirs, names, arguments)
