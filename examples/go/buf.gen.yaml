version: v2
clean: true
inputs:
  - directory: ../../proto
    paths: [../../proto/tidegate]
    exclude_paths: [../../proto/tidegate/internal]
  - directory: ../proto
# Puts the stubs in this module, and leaves google.api to genproto.
managed:
  enabled: true
  override:
    - {file_option: go_package_prefix, value: example.com/tour/gen}
  disable:
    - path: google
plugins:
  - {local: protoc-gen-go, out: gen, opt: paths=source_relative}
  - {local: protoc-gen-go-grpc, out: gen, opt: paths=source_relative}
