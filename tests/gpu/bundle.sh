#!/usr/bin/env bash
# Builds target/gpu-bundle: run.sh and all that it needs. With --debug it takes the dev profile.
set -euo pipefail
cd "$(dirname "$0")/../.."

bundle=target/gpu-bundle
if [ "${1:-}" = --debug ]; then
    # With the examples, features resolve as they do for the tests, and that build is reused.
    cargo build --workspace --lib --bins --examples
    built=target/debug
else
    cargo build --release -p fencepool-cli -p fencepool-gpu -p fencepool-capi
    built=target/release
fi

rm -rf "$bundle"
mkdir -p "$bundle/traces/quick"
install --strip "$built/fencepool" "$built/fencepool-gpu" "$bundle"
install tests/gpu/run.sh tests/gpu/train.py "$bundle"
cp -r capi/python/{fencepool_torch,torch_checks} "$bundle"
cp capi/include/fencepool.h "$bundle/fencepool_torch"
install --strip "$built/libfencepool_c.so" "$bundle/fencepool_torch/libfencepool.so"
cp examples/traces/{gpt2-train,relay-resnet50-train}.csv "$bundle/traces"
head -n 100 "$bundle/traces/gpt2-train.csv" >"$bundle/traces/quick/gpt2-train.csv"
# Far enough for the second stream to take over.
head -n 1200 "$bundle/traces/relay-resnet50-train.csv" >"$bundle/traces/quick/relay-resnet50-train.csv"

size=$(du --summarize --apparent-size --block-size=1M "$bundle" | cut -f1)
echo "$bundle: $size MiB"
[ "$size" -lt 60 ] || { echo "the bundle has to stay under 60 MiB" >&2 && exit 1; }
