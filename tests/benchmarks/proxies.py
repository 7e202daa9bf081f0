"""Starts each proxy in front of one back end, with one worker, no access log, reused connections and 1 MiB windows."""

import json
from pathlib import Path

from processes import Server, Site

WINDOW = 1 << 20
UNLIMITED = 1_000_000


def certificate(site: Site) -> Path:
    """One file with a certificate and its key, for a proxy's `tls`."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy -keyout -"
    file = site.directory / "proxy.pem"
    file.write_text(site.run(*command.split(), "-addext", "basicConstraints=CA:FALSE").stdout)
    return file


def tidegate(site: Site, backend: str, *, tls: Path | None = None, config: str = "") -> Server:
    address = site.address()
    file = site.directory / f"tidegate-{address}.toml"
    file.write_text(config + (f"\n[listener_defaults]\ntls = {{ cert = '{tls}', key = '{tls}' }}" if tls else ""))
    return site.serve("gateway", "--threads", "1", "--backend", backend, "--config", file, address=address)


def bare_relay(site: Site, backend: str) -> Server:
    """The h2 library with nothing around it."""
    address = site.address()
    return site.start(address, site.binaries / "tidegate-test-relay", address, backend)


def nginx(site: Site, backend: str) -> Server:
    return nginx_with(site, backend, "http2; location / { grpc_pass grpc://backend; }")


def nginx_with(site: Site, backend: str, server: str) -> Server:
    """`server` is what follows the address in its `listen`."""
    address = site.address()
    config = site.directory / f"nginx-{address}.conf"
    temporary = " ".join(f"{kind}_temp_path nginx;" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    config.write_text(f"""
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 32768; }}
http {{
    {temporary}
    access_log off;
    keepalive_requests {UNLIMITED};
    http2_max_concurrent_streams 1000;
    client_max_body_size 0;
    client_body_buffer_size 256k;
    grpc_buffer_size 256k;
    upstream backend {{ server {backend}; keepalive 1024; keepalive_requests {UNLIMITED}; }}
    server {{ listen {address} {server} }}
}}
""")
    return site.start(address, "nginx", "-e", "stderr", "-p", site.directory, "-c", config)


def haproxy(site: Site, backend: str, *, tls: Path | None = None, buffer: int = 16 << 10) -> Server:
    address = site.address()
    config = site.directory / f"haproxy-{address}.cfg"
    config.write_text(f"""
global
    nbthread 1
    tune.bufsize {buffer}
    tune.h2.initial-window-size {WINDOW}
defaults
    mode http
    timeout connect 5s
    timeout client 5m
    timeout server 5m
listen grpc
    bind {address} {f"ssl crt {tls} alpn h2" if tls else "proto h2"}
    http-reuse always
    server backend {backend} proto h2
""")
    return site.start(address, "haproxy", "-db", "-f", config)


def typed(name: str, **fields: object) -> dict[str, object]:
    return {"@type": f"type.googleapis.com/envoy.extensions.{name}", **fields}


def envoy(
    site: Site, backend: str, *filters: dict[str, object], tls: Path | None = None, http1: bool = False
) -> Server:
    def socket(address: str) -> dict[str, object]:
        host, port = address.split(":")
        return {"socket_address": {"address": host, "port_value": int(port)}}

    http2 = {"initial_stream_window_size": WINDOW, "initial_connection_window_size": 16 * WINDOW}
    route = {"match": {"prefix": "/"}, "route": {"cluster": "backend", "timeout": "0s"}}
    manager = typed(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="grpc",
        generate_request_id=False,
        upgrade_configs=[{"upgrade_type": "websocket"}],
        http2_protocol_options=http2,
        route_config={"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        http_filters=[*filters, {"name": "router", "typed_config": typed("filters.http.router.v3.Router")}],
    )
    spoken = {"http_protocol_options": {}} if http1 else {"http2_protocol_options": http2}
    protocol = typed("upstreams.http.v3.HttpProtocolOptions", explicit_http_config=spoken)
    cluster = {
        "name": "backend",
        "typed_extension_protocol_options": {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": protocol},
        "circuit_breakers": {
            "thresholds": [dict.fromkeys(["max_connections", "max_requests", "max_pending_requests"], UNLIMITED)]
        },
        "load_assignment": {
            "cluster_name": "backend",
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": socket(backend)}}]}],
        },
    }
    address = site.address()
    chain: dict[str, object] = {"filters": [{"name": "http", "typed_config": manager}]}
    if tls:
        pair = {"certificate_chain": {"filename": str(tls)}, "private_key": {"filename": str(tls)}}
        context = {"tls_certificates": [pair], "alpn_protocols": ["h2"]}
        secure = typed("transport_sockets.tls.v3.DownstreamTlsContext", common_tls_context=context)
        chain["transport_socket"] = {"name": "tls", "typed_config": secure}
    listener = {"address": socket(address), "filter_chains": [chain]}
    config = site.directory / f"envoy-{address}.json"
    config.write_text(json.dumps({"static_resources": {"listeners": [listener], "clusters": [cluster]}}))
    return site.start(address, "envoy", "--concurrency", "1", "--disable-hot-restart", "-l", "warn", "-c", config)


def envoy_json(site: Site, backend: str, descriptor_set: str) -> Server:
    """Envoy with its transcoder, set as close to Tidegate's defaults as it goes."""
    # Envoy refuses to start on a `response_body` that is not raw bytes.
    text = site.run("buf", "build", descriptor_set, "--output", "-#format=json").stdout
    api = json.loads(text, object_hook=lambda fields: {key: fields[key] for key in fields if key != "responseBody"})
    site.run("buf", "build", "--output", "envoy.binpb", "--", "-#format=json", stdin=json.dumps(api))
    transcoder = typed(
        "filters.http.grpc_json_transcoder.v3.GrpcJsonTranscoder",
        proto_descriptor="envoy.binpb",
        services=["test.echo.v1.EchoService", "test.mirror.v1.MirrorService"],
        auto_mapping=True,
        convert_grpc_status=True,
        query_param_unescape_plus=True,
        print_options={"stream_newline_delimited": True},
        request_validation_options={"reject_unknown_method": True, "reject_unknown_query_parameters": True},
    )
    return envoy(site, backend, {"name": "json", "typed_config": transcoder})
