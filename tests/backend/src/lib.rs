//! An ordinary gRPC server for tests and benchmarks to put behind the gateway.
