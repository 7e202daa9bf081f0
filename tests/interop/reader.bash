#!/usr/bin/env bash
# Sourced before the commands of a page, in a network namespace of their own. It does what a reader does by hand.
set -euo pipefail
trap 'echo "failed: $BASH_COMMAND" >&2' ERR

# A reader leaves a server running in another terminal, and stops it before starting the next.
tidegate() {
  case ${1:-} in
    up | serve)
      if [ -n "${server:-}" ]; then
        kill "$server"
        wait "$server"
      fi
      "$(type -P tidegate)" "$@" >&2 &
      server=$!
      until curl --fail --silent --output /dev/null 127.0.0.1:7400/_tidegate/ready; do
        kill -0 "$server"
        sleep 0.05
      done
      ;;
    *) command tidegate "$@" ;;
  esac
}

# Commands that take minutes are run by other tests, and no others may pass unrun.
cargo() {
  case "$*" in
    "run --release -- "*) tidegate "${@:4}" ;;
    "test --workspace") echo "run by .ci/run: cargo $*" >&2 ;;
    *) return 127 ;;
  esac
}

ip link set lo up
