"""`tidegate run` on a terminal, which tmux provides."""

import shlex

import pytest

from processes import eventually


class Terminal:
    def __init__(self, site):
        self.site = site

    def tmux(self, *arguments):
        return self.site.run("tmux", "-u", "-S", "tmux.socket", *arguments).stdout

    def run(self, *arguments):
        command = shlex.join([str(self.site.tidegate), "run", *arguments])
        self.tmux("new-session", "-d", "-x", "100", "sh", "-c", f"trap : INT; {command}; echo exit $?; sleep 600")

    def lines_once(self, text):
        """The screen, once it shows `text`."""
        screen = eventually(repr(text), lambda: text in (shown := self.tmux("capture-pane", "-p")) and shown)
        return [line.rstrip() for line in screen.strip().splitlines()]


@pytest.fixture
def terminal(site):
    site.environment["TIDEGATE_ENDPOINT"] = site.up("--slots", "2").address
    terminal = Terminal(site)
    yield terminal
    terminal.tmux("kill-server")


def test_the_bar_shows_progress_below_the_output_and_leaves_no_trace(site, terminal):
    (site.directory / "list").write_text("a\nb\nc\nd\n")
    script = "case $0 in a) echo a;; b) until [ -e go ]; do sleep 0.05; done; printf b;; *) echo $0;; esac"
    terminal.run("--each", "list", "--", "sh", "-c", script)
    output, bar = terminal.lines_once("3/4")
    assert output == "a" and bar.startswith("━") and bar.endswith("1 running")
    (site.directory / "go").touch()
    assert terminal.lines_once("exit") == ["a", "bc", "d", "exit 0"]


def test_a_waiting_task_says_why_and_ctrl_c_cancels_it(site, terminal):
    terminal.run("--label", "zone=moon", "--", "true")
    terminal.lines_once("waiting: no executor has the labels zone=moon")
    terminal.tmux("send-keys", "C-c")
    *_, notice, end = terminal.lines_once("exit")
    job = site.run(site.tidegate, "job", "list", "--state", "cancelled", "--ids").stdout.strip()
    assert notice.endswith(f"tidegate: cancelling job {job}") and end == "exit 130"


@pytest.mark.parametrize(("first", "shown", "code"), [("a", ["a", "b"], 0), ("other", ["other", "a", "b"], 125)])
def test_a_second_attempt_stands_once_or_the_exit_code_says_that_it_does_not(site, terminal, first, shown, code):
    fail = f"echo {first}; until [ -e go ]; do sleep 0.05; done; exit 1"
    terminal.run("--attempts", "2", "--", "sh", "-c", f"[ -e go ] || {{ {fail}; }}; echo a; echo b")
    eventually("the first attempt's output", lambda: first in terminal.tmux("capture-pane", "-p").split("\n"))
    (site.directory / "go").touch()
    lines = terminal.lines_once("\nexit ")
    assert [line for line in lines if line in ("a", "b", "other")] == shown and lines[-1] == f"exit {code}"
