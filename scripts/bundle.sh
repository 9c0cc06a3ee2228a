#!/bin/bash
# usage: [VARIABLE=VALUE...] scripts/bundle.sh [PART...]
#
# Builds the named parts, or all of them, into a folder that runs on a GPU machine without cargo.
# No GPU is needed to build. Parts that are not named stay as they are.
#
#   CUDA       a toolkit's prefix, for the peers and for what uses cust or nvcc
#   RMM        where `pip install --no-deps --target RMM librmm-cu13 rapids-logger` put RMM
#   CUDA_ARCH  the GPU that the peers and user-kernels are compiled for (default sm_90)
#   FEATURES   streambox's features (default opencl,dlpack,safetensors,timeline)
#   BUNDLE     the folder to fill (default bundle)
set -euo pipefail
shopt -s nullglob

root=$(cd "$(dirname "$0")/.." && pwd)
out=$(realpath -m "${BUNDLE:-$root/bundle}")
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
export CARGO_TARGET_DIR
features=${FEATURES-opencl,dlpack,safetensors,timeline}
checks=crates/gpu-tests
cd "$root"

# A part is a function part_NAME, under one line of comment, which --help shows.

# tests/: the suite and the unit tests; run.sh runs them
part_tests() {
  verb="test --no-run" build tests --features "$features" --test suite --lib
  install -m 644 $checks/info.py "$out/tests"
  install $checks/run-tests.sh "$out/tests/run.sh"
}

# examples/: the library's examples; run.sh runs each in turn
part_examples() {
  # Cargo passes over the examples whose features are off.
  build examples --features "$features" --examples
  if has_toolkit "the example saxpy"; then
    with_toolkit build examples --features "$features,cust" --example saxpy
  fi
  install -m 644 benches/traces/resnet50_train.csv "$out/examples/trace.csv"
  install $checks/run-examples.sh "$out/examples/run.sh"
}

# benches/: our side of the benchmarks, and the traces; run.sh runs them
part_benches() {
  build benches --features "$features" --bench suite
  copy_bench_scripts
}

# benches/peers/: the other side; needs CUDA and RMM
part_peers() {
  : "${CUDA:?set it to the prefix of a CUDA 13 toolkit}" "${RMM:?set it to the folder that holds librmm}"
  local rmm=$RMM/librmm logger=$RMM/rapids_logger
  install -D -m 644 -t "$out/benches/peers" benches/peers/*.{py,cpp,hpp} \
    "$rmm/lib64/librmm.so" "$logger/lib64/librapids_logger.so"
  copy_bench_scripts
  compile_peer allocators -isystem "$rmm/include" -I"$rmm/include/rapids" -I"$logger/include" \
    -L"$rmm/lib64" -L"$logger/lib64" -lrmm -lrapids_logger \
    -Xlinker --allow-shlib-undefined
  compile_peer kernels
  compile_peer transfers
  with_toolkit build benches/peers -p rust-peers
}

# tools/: the streambox command
part_tools() {
  build tools -p streambox-tools --features opencl
}

# the parts below; interop/run.py runs those in interop/, and needs tests for some checks
part_extras() {
  part_cust-cudarc
  part_python
  part_torch
  part_halo
  part_all_reduce
  part_user-kernels
}

# interop/: the tests against cust, cudarc and cuBLAS; needs CUDA
part_cust-cudarc() {
  copy_interop_runner
  has_toolkit "the tests against cust and cudarc" || return 0
  with_toolkit build interop -p streambox-gpu-tests --test gpu
}

# interop/: the package streambox, the module streambox_py and their tests, for PYTHONPATH
part_python() {
  copy_interop_runner
  cargo build --profile wheel -p streambox-py
  install -s "$CARGO_TARGET_DIR/wheel/libstreambox_py.so" "$out/interop/streambox_py.abi3.so"
  cp -rL crates/python/python/streambox "$out/interop"
  echo 'import sys, streambox_py; sys.modules[__name__] = streambox_py' >"$out/interop/streambox/streambox_py.py"
  install -D -m 644 -t "$out/interop/python" crates/python/tests/*.py
  install -m 644 -t "$out/interop" crates/python/benches/*.py benches/peers/weights.py
  install -D -m 644 -t "$out/interop/python/allocators" crates/python/tests/allocators/*.py
}

# interop/: the C library, the module streambox_torch and their tests, for PYTHONPATH
part_torch() {
  copy_interop_runner
  cargo build --release -p streambox-torch
  install -s -t "$out/interop" "$CARGO_TARGET_DIR/release/libstreambox_torch.so"
  install -m 644 -t "$out/interop" crates/torch/*.py
  install -D -m 644 -t "$out/interop/pytorch" crates/torch/tests/*.py
  cp -r crates/torch/{examples,include,src} "$out/interop"
}

# interop/: the stencil example; needs MPI
part_halo() {
  build_with_mpi halo
}

# interop/: the NCCL example; needs MPI
part_all_reduce() {
  build_with_mpi all_reduce
}

# examples/: a user's crate, with a cubin beside its PTX; needs CUDA
part_user-kernels() {
  has_toolkit "the example user-kernels" || return 0
  NVCC=$CUDA/bin/nvcc STREAMBOX_CUDA_ARCHS=${CUDA_ARCH:-sm_90} build examples \
    --manifest-path examples/user-kernels/Cargo.toml --target-dir "$CARGO_TARGET_DIR/user-kernels"
  install $checks/run-examples.sh "$out/examples/run.sh"
}

# candle/: the tests against candle, and candle_load; needs CUDA with cuBLAS, cuRAND and NVRTC; only if named
part_candle() {
  has_toolkit "the tests against candle" || return 0
  local arch=${CUDA_ARCH:-sm_90}
  # candle is long to build, so it is not optimised, and has only the kernels that these launch.
  NVCC=$root/crates/candle/nvcc.sh KERNELS='affine cast unary' CUDA_COMPUTE_CAP=${arch#sm_} \
    PATH=$CUDA/bin:$PATH LIBRARY_PATH=$CUDA/lib:$CUDA/lib/stubs:$CUDA/lib64:$CUDA/lib64/stubs:${LIBRARY_PATH-} \
    profile=dev build candle -p streambox-candle --test candle --examples --target-dir "$CARGO_TARGET_DIR/candle" \
    --config profile.dev.package.streambox.opt-level=3
}

# usage: [verb=CARGO_COMMAND] [profile=PROFILE] build FOLDER CARGO_ARGUMENTS...
# Puts the programs that cargo builds into FOLDER, stripped and without the hash in their names.
build() {
  local folder=$out/$1 program name
  shift
  mkdir -p "$folder"
  # shellcheck disable=SC2086
  cargo ${verb:-build} --profile "${profile:-release}" --message-format json-render-diagnostics "$@" |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
    while read -r program; do
      name=$(basename "$program" | sed -E 's/-[0-9a-f]{16}$//')
      strip -o "$folder/$name" "$program"
    done
}

# usage: build_with_mpi PACKAGE
build_with_mpi() {
  copy_interop_runner
  if command -v mpicc >/dev/null; then
    build interop -p "$1"
  else
    echo "skipped the example $1: it needs MPI" >&2
  fi
}

# usage: has_toolkit WHAT_NEEDS_IT
has_toolkit() {
  [[ -n ${CUDA-} ]] || { echo "skipped $1: set CUDA to a toolkit's prefix" >&2 && return 1; }
}

# Runs a build that uses cust. What it makes links libcuda, and cannot start without a driver.
with_toolkit() {
  CUDA_LIBRARY_PATH=$CUDA LIBRARY_PATH=$CUDA/lib/stubs:$CUDA/lib64/stubs "$@"
}

# usage: compile_peer NAME NVCC_ARGUMENTS...
compile_peer() {
  local source=benches/peers/$1.cu program=$out/benches/peers/$1
  shift
  if [[ -f $program && -z $(find "$source" benches/peers/*.hpp -newer "$program") ]]; then
    return
  fi
  echo "   Compiling $source" >&2
  "$CUDA/bin/nvcc" -O3 -std=c++20 -arch="${CUDA_ARCH:-sm_90}" -ccbin g++ "$source" -o "$program" \
    -L"$CUDA/lib/stubs" -L"$CUDA/lib64/stubs" -lcuda -Xlinker --strip-all "$@"
}

copy_bench_scripts() {
  install -D -t "$out/benches" benches/run.sh benches/*.py
  install -D -m 644 -t "$out/benches/traces" benches/traces/*
}

copy_interop_runner() {
  install -D -m 644 $checks/run-interop.py "$out/interop/run.py"
}

usage() {
  sed -n '2,/^set /s/^# \?//p' scripts/bundle.sh
  echo -e "\nThe parts:\n"
  awk -F '^part_|[(]' '/^part_/ { printf "  %-13s %s\n", $2, above } { above = substr($0, 3) }' scripts/bundle.sh
}

(($#)) || set -- tests examples benches peers tools extras
for part in "$@"; do
  if [[ $part == --help || $part == -h ]]; then
    usage && exit
  elif ! declare -F "part_$part" >/dev/null; then
    echo "there is no part '$part'; --help lists the parts" >&2
    exit 2
  fi
done
mkdir -p "$out"
for part in "$@"; do
  "part_$part"
done
du -h --max-depth 1 "$out"
