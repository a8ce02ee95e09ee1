#!/usr/bin/env bash
# Everything that can be checked of the CUDA and HIP backends without a GPU. With arguments, it only
# runs the tests that they select.
set -euo pipefail
cd "$(dirname "$0")/../.."

tests/gpu/doubles/build.sh
export LD_LIBRARY_PATH=$PWD/target/doubles${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
unset FENCEPOOL_HIP_LIBRARY

# `--workspace` resolves features as `./tasks test` does, so its build is reused.
cargo test --workspace --test doubles -- --quiet "$@"
[ $# -eq 0 ] || exit 0

cargo test --workspace --doc -- GpuManual
tests/gpu/bundle.sh --debug
for backend in cuda hip; do
    target/gpu-bundle/run.sh "$backend" --quick
done
for example in cuda_kernel cuda_pipeline; do
    "target/debug/examples/$example"
done
target/debug/fencepool-server
