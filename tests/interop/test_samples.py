"""The sample files in deploy/ are accepted by the programs that read them."""

import pytest

from processes import ROOT


@pytest.mark.parametrize("sample", ["tidegate.toml", "kubernetes/gateway.toml"])
def test_a_configuration_passes_its_check(site, sample):
    site.run(site.tidegate, "check", ROOT / "deploy" / sample)


def test_prometheus_takes_its_configuration_and_rules(site):
    assert "rules found" in site.run("promtool", "check", "config", ROOT / "deploy/prometheus/prometheus.yml").stdout
