# From the root of the repository: docker build --file deploy/Dockerfile --tag tidegate .

ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim
# A stage or an image that has the programs in /out.
ARG BINARIES=build

# The workspace with empty crates. It changes only when a manifest does, so the dependencies below stay cached.
FROM ${RUST_IMAGE} AS skeleton
WORKDIR /src
COPY . .
RUN find . -type f ! -name Cargo.toml ! -name Cargo.lock ! -name lib.rs ! -name main.rs ! -name build.rs -delete \
 && find . -type d -empty -delete \
 && echo 'fn main() {}' | tee $(find . -name '*.rs')

FROM ${RUST_IMAGE} AS build
ARG PROFILE=release
WORKDIR /src
COPY --from=skeleton /src .
RUN cargo build --locked --profile "$PROFILE" --package tidegate --package tidegate-test-backend
COPY . .
# Cargo goes by the times of files, and those copied can be older than the empty crates.
RUN find . -path ./target -prune -o -name '*.rs' -exec touch {} + \
 && cargo build --locked --profile "$PROFILE" --package tidegate --package tidegate-test-backend \
 && install -D --strip --target-directory /out target/*/tidegate target/*/tidegate-test-backend

FROM ${BINARIES} AS binaries

FROM ${RUNTIME_IMAGE} AS runtime
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates curl tini \
 && rm -r /var/lib/apt/lists \
 && useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/tidegate tidegate \
 && useradd --uid 10002 --user-group --no-create-home --home-dir /work tidegate-task \
 && install -d -o tidegate -g tidegate /var/lib/tidegate /run/tidegate \
 && install -d -o tidegate-task -g tidegate-task /work
USER 10001:10001
# `tidegate run` starts a task in the caller's directory, so every container has the same one.
WORKDIR /work

FROM runtime AS example-backend
COPY --from=binaries /out/tidegate-test-backend /usr/local/bin/
EXPOSE 50051
HEALTHCHECK --interval=5s --start-period=30s CMD ["bash", "-c", "</dev/tcp/127.0.0.1/50051"]
ENTRYPOINT ["tini", "--", "tidegate-test-backend", "--listen", "0.0.0.0:50051", "--no-record"]

FROM runtime AS tidegate
COPY deploy/claim-data-dir /usr/local/bin/
COPY --from=binaries /out/tidegate /usr/local/bin/
# Not TIDEGATE_LISTEN, which would open the API beside the listeners of a configuration file.
ENV TIDEGATE_DEFAULT_LISTEN=0.0.0.0:7400 TIDEGATE_DATA_DIR=/var/lib/tidegate
EXPOSE 7400
HEALTHCHECK --interval=5s --start-period=30s CMD ["curl", "-fsS", "http://127.0.0.1:7400/_tidegate/ready"]
ENTRYPOINT ["tini", "--", "tidegate"]
CMD ["up"]
