#!/usr/bin/env bash
# Everything that can be checked of the CUDA and HIP backends without a GPU. With arguments, it only
# runs the tests that they select.
set -euo pipefail
cd "$(dirname "$0")/.."

gpu/doubles/build.sh
export LD_LIBRARY_PATH=$PWD/target/doubles${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
unset FENCEPOOL_HIP_LIBRARY

cargo test -p fencepool-gpu --test doubles -- --quiet "$@"
[ $# -eq 0 ] || exit 0

cargo clippy -p fencepool-gpu --test doubles -- -D warnings
for feature in cuda hip; do
    cargo clippy -p fencepool --features "$feature" -- -D warnings
done
for example in cuda_kernel cuda_pipeline; do
    cargo run --quiet -p fencepool-gpu --example "$example"
done
