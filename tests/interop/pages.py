"""Reads the commands that a page of the manual shows."""

import re

from processes import ROOT

BLOCKS = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


def blocks(page: str) -> list[tuple[str, str]]:
    """Each block of commands, with the block of output right after it, if there is one."""
    found = BLOCKS.findall((ROOT / page).read_text())
    assert found, f"{page} has no commands"
    return found
