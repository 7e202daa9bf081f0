"""The commands on a page work as they are written, and print what the page shows."""

import re
from pathlib import Path

import pytest

from pages import blocks
from processes import ROOT

END = "-- end of block --\n"
# The pages use the default ports, and every process ends with the shell.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def pattern(shown):
    """`...` stands for anything, and the amount of white space does not matter."""
    return ".*".join(r"\s*".join(map(re.escape, part.split())) for part in shown.split("..."))


@pytest.mark.parametrize(
    "page", ["README.md", "docs/grpcurl.md", "docs/tutorial.md", "docs/incident.md", "examples/shop/README.md"]
)
def test_the_commands_work_as_written(site, page):
    del site.environment["TIDEGATE_TOKEN"]
    site.environment["PATH"] = f"{site.binaries}:{site.environment['PATH']}"
    for name in ["deploy", "examples"]:
        (site.directory / name).symlink_to(ROOT / name)
    script = "".join(f"{commands}printf -- '{END}'\n" for commands, _ in blocks(page))

    done = site.run(*ISOLATED, "bash", "-c", f'source "$0"\n{script}', Path(__file__).with_name("reader.bash"))
    for (commands, shown), printed in zip(blocks(page), done.stdout.split(END)[:-1], strict=True):
        assert re.search(pattern(shown), printed, re.DOTALL), f"{commands}printed:\n{printed}"
