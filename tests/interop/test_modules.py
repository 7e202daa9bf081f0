"""Imports between the top-level modules of each crate run one way. The compiler forbids only cycles of crates."""

import re
import tomllib
from graphlib import TopologicalSorter

import pytest

from processes import ROOT

SOURCES = [ROOT / "gateway/src", *sorted(ROOT.glob("gateway/*/src")), *sorted(ROOT.glob("services/*/src"))]


def code_of(file):
    """Without its comments and its tests, which may use any module."""
    return re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", file.read_text())[0])


def first_names(paths):
    """The first name of each path in `a::b` or `{a::{b, c}, d}`."""
    return re.findall(r"(?:^|[{,])\s*(\w+)", re.sub(r"::\{[^{}]*\}", "", paths))


def imports(source):
    modules = {path.stem for path in source.iterdir()} - {"lib", "main"}
    home = {module: module for module in modules}
    root = next(file for file in [source / "lib.rs", source / "main.rs"] if file.exists())
    for module, names in re.findall(r"use (?:self::|crate::)?(\w+)::([^;]+);", code_of(root)):
        if module in modules:
            home |= {name: module for name in re.findall(r"\w+", names) if name not in modules}
    graph = {module: set() for module in modules}
    for file in source.rglob("*.rs"):
        module = file.relative_to(source).parts[0].removesuffix(".rs")
        if module in modules and "tests" not in str(file.relative_to(source)):
            is_top_level = file.relative_to(source).as_posix() in (f"{module}.rs", f"{module}/mod.rs")
            root_name = "(?:crate|super)" if is_top_level else "crate"
            for paths in re.findall(rf"\b{root_name}::(\{{[^;]*\}}|\w+)", code_of(file)):
                graph[module] |= {home[name] for name in first_names(paths) if name in home} - {module}
    return graph


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.parent.name)
def test_no_import_cycle_spans_two_modules(source):
    # It raises an error that lists the cycle.
    assert list(TopologicalSorter(imports(source)).static_order())


def dependencies(crate):
    return set(tomllib.loads((ROOT / crate / "Cargo.toml").read_text())["dependencies"])


def test_the_gateways_spec_and_transport_depend_on_no_other_part():
    for crate in ["gateway/spec", "gateway/transport"]:
        assert not {name for name in dependencies(crate) if name.startswith("gateway-")}
    assert "tokio" not in dependencies("gateway/spec")


@pytest.mark.parametrize(
    "directory",
    [
        "gateway/spec/src",
        "gateway/proxy/src/routing",
        "gateway/proxy/src/security",
        "services/resource-manager/src/scheduler",
        "services/resource-manager/src/state",
        "services/resource-manager/src/views",
    ],
)
def test_code_that_only_decides_makes_no_status(directory):
    files = list((ROOT / directory).rglob("*.rs"))
    assert files and not [file.name for file in files if re.search(r"\bStatus\b", code_of(file))]
