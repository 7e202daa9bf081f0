"""Real shells complete commands and flags, and `--version` names the release."""

import tomllib

from processes import ROOT


def script(site, shell, name):
    (site.directory / name).write_text(site.run(site.tidegate, "completions", shell).stdout)


def test_bash(site):
    script(site, "bash", "script")
    ask = (
        'source ./script; COMP_WORDS=(tidegate "$@"); COMP_CWORD=$#; _tidegate tidegate "${!#}"; echo "${COMPREPLY[@]}"'
    )
    assert site.run("bash", "-c", ask, "-", "serve", "ta").stdout == "task-executor\n"
    assert site.run("bash", "-c", ask, "-", "run", "--ea").stdout == "--each\n"


def test_fish_offers_exactly_the_commands_in_the_help(site):
    script(site, "fish", "script")
    offered = site.run("fish", "-c", "source ./script; complete -C 'tidegate '").stdout.splitlines()
    listed = site.run(site.tidegate, "--help").stdout.split("Commands:\n")[1].split("\n\n")[0].splitlines()
    assert {line.split()[0] for line in offered} == {line.split()[0] for line in listed if line[2] != " "}


def test_zsh_loads_its_script(site):
    script(site, "zsh", "_tidegate")
    load = "fpath+=$PWD; autoload compinit; compinit -u -D; autoload +X $_comps[tidegate] && functions _tidegate"
    assert "--each" in site.run("zsh", "-fc", load).stdout


def test_version(site):
    release = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert site.run(site.tidegate, "--version").stdout == f"tidegate {release}\n"
