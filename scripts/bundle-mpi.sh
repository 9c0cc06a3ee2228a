#!/bin/bash
# usage: scripts/bundle-mpi.sh EXAMPLE OUT
#
# Adds an example that needs MPI, halo or all_reduce, to OUT/interop.
set -euo pipefail

name=$1 out=$2
crate=$(cd "$(dirname "$0")/../examples/$name" && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$crate/target}
if ! command -v mpicc >/dev/null; then
  echo "skipped the example $name: it needs MPI" >&2
  exit
fi
cargo build --release --manifest-path "$crate/Cargo.toml"
install -D -s -t "$out/interop" "$CARGO_TARGET_DIR/release/$name"
