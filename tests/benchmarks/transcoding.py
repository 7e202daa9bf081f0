"""CPU per call from JSON to gRPC and back, beside Envoy's transcoder."""

import json
import re
from functools import partial

import proxies
from measure import benchmark_site, cpu_seconds, interleave, parse_options, report
from processes import Server, Site

CONNECTIONS = 16
STREAMS = 16


def thing(number: int) -> dict[str, object]:
    return {
        "id": f"thing-{number:04}",
        "name": "A small thing",
        "int32Value": 1000 + number,
        "colour": "COLOUR_RED",
        "tags": ["a", "bc"],
    }


# Each has its number of calls. The same bytes cost more as many small values than as one text.
LOADS: dict[str, tuple[dict[str, object], int]] = {
    "100 B": (thing(0), 12_000),
    "4 KB in 40 messages": ({"children": [thing(number) for number in range(40)]}, 3_000),
    "4 KB in one text": ({"name": "Some words to carry. " * 190}, 8_000),
}


def microseconds_per_call(site: Site, proxy: Server, message: dict[str, object], calls: int) -> float:
    body = site.directory / "body.json"
    size = body.write_text(json.dumps(message, separators=(",", ":")))
    before = cpu_seconds(proxy.process.pid)
    output = site.run(
        "h2load",
        f"--requests={calls}",
        f"--clients={CONNECTIONS}",
        f"--max-concurrent-streams={STREAMS}",
        f"--data={body}",
        "--header=content-type: application/json",
        f"http://{proxy.address}/v1/things",
    ).stdout
    spent = cpu_seconds(proxy.process.pid) - before
    received = re.search(r"\((\d+)\) data", output)
    if f" {calls} 2xx" not in output or not received or int(received[1]) != calls * size:
        raise RuntimeError(f"some calls through {proxy.process.args!r} failed:\n{output}")
    return spent / calls * 1e6


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site:
        backend = site.backend("--no-record", "--write-descriptors", "api.binpb").address
        servers = {"Tidegate": proxies.tidegate(site, backend), "Envoy": proxies.envoy_json(site, backend, "api.binpb")}
        for name, (message, calls) in LOADS.items():
            for server in servers.values():
                microseconds_per_call(site, server, message, CONNECTIONS * STREAMS)
            calls = max(options.scaled(calls), CONNECTIONS)
            runs = {peer: partial(microseconds_per_call, site, each, message, calls) for peer, each in servers.items()}
            report(f"JSON calls of {name}", "CPU µs per call", interleave(options, runs))


if __name__ == "__main__":
    main()
