# `buf generate` in this directory writes stubs of the public API to gen/. See docs/stubs.md.
version: v2
clean: true
inputs:
  - directory: .
    paths: [tidegate]
    exclude_paths: [tidegate/internal]
plugins:
  - {local: protoc-gen-go, out: gen/go}
  - {local: protoc-gen-go-grpc, out: gen/go}
  - {protoc_builtin: java, out: gen/java}
  - {local: protoc-gen-grpc-java, out: gen/java}
  - {protoc_builtin: python, out: gen/python}
  - {protoc_builtin: pyi, out: gen/python}
  - {local: grpc_python_plugin, out: gen/python}
