"""A gateway before the API in library.proto, which is annotated as Google's are."""

import sys
import sysconfig
from pathlib import Path

from processes import eventually


def start(site, config=""):
    imports = [f"-I{Path(__file__).parent}", f"-I{sysconfig.get_path('purelib')}"]
    output = ["--include_imports", "--include_source_info", "-olibrary.binpb"]
    site.run(sys.executable, "-m", "grpc_tools.protoc", *imports, *output, "library.proto")
    (site.directory / "tidegate.toml").write_text(config)
    backend = site.backend("--descriptors", "library.binpb")
    gateway = site.up("--config", "tidegate.toml", "--backend", backend.address)
    status = [site.tidegate, "status", "--endpoint", gateway.address]
    eventually("its schema", lambda: "library.v1.Library" in site.run(*status).stdout)
    return gateway
