# The classes of google.api come from proto-google-common-protos, and are not generated.
version: v2
inputs:
  - directory: ../../proto
    paths: [../../proto/tidegate]
    exclude_paths: [../../proto/tidegate/internal]
  - directory: ../proto
plugins:
  - {protoc_builtin: java, out: src/main/java}
  - {local: protoc-gen-grpc-java, out: src/main/java}
