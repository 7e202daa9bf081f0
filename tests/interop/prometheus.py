"""A real Prometheus, for the tests that need one."""

import json
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

from processes import ROOT

RULES = ROOT / "deploy/prometheus/alerts.yml"


class Prometheus:
    """Scrapes `targets` and runs `rules` every second."""

    def __init__(self, site, targets, rules=RULES):
        job = {"job_name": "tidegate", "metrics_path": "/_tidegate/metrics", "static_configs": [{"targets": targets}]}
        intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": intervals, "scrape_configs": [job], "rule_files": [str(rules)]}
        (site.directory / "prometheus.yml").write_text(json.dumps(config))
        self.address = site.address()
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address={self.address}"]
        site.start(self.address, "prometheus", *flags)

    def query(self, expression):
        return self.read(f"query?{urlencode({'query': expression})}", "result")

    def alerts(self):
        return self.read("alerts", "alerts")

    def read(self, path, field):
        try:
            with urlopen(f"http://{self.address}/api/v1/{path}") as response:
                return json.load(response)["data"][field]
        except HTTPError as error:
            # It listens before it is ready.
            if error.code == 503:
                return []
            raise
