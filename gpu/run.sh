#!/usr/bin/env bash
# Checks and measures fencepool on a machine with a GPU. It needs the driver, and no Rust or network.
# `./tasks gpu-bundle` puts it in a folder with all that it runs.
set -uo pipefail
cd "$(dirname "$0")" || exit 2

backend=${1:-}
if [[ ! $backend =~ ^(cuda|hip)$ || ! ${2:-} =~ ^(--quick)?$ || $# -gt 2 ]]; then
    echo "usage: run.sh cuda|hip [--quick]" >&2
    exit 2
fi
if [ ! -x fencepool-gpu ]; then
    echo "run the copy of this script that ./tasks gpu-bundle makes" >&2
    exit 2
fi

# The limits add up to less than five minutes.
traces=traces churn=20000 patience=1
if [ $# -eq 2 ]; then
    # For the stand-in drivers, which fill and copy on a CPU that may be busy.
    traces=traces/quick churn=500 patience=5
fi

failed=()
step() {
    local name=$1 limit=$(($2 * patience)) start=$SECONDS status=0
    echo "== $name"
    timeout --kill-after=1 "$limit" "${@:3}" || status=$?
    case $status in
        0) echo "== passed in $((SECONDS - start)) s" ;;
        124 | 137) echo "== FAILED: not done in $limit s" ;;
        *) echo "== FAILED with status $status" ;;
    esac
    [ $status -eq 0 ] || failed+=("$name")
}

replay=(./fencepool replay --backend "$backend" --verify)
step "conformance" 45 ./fencepool-gpu conformance "$backend"
step "held streams" 20 ./fencepool-gpu holds "$backend"
step "replay on one stream" 35 "${replay[@]}" "$traces/gpt2-train.csv"
step "replay on several streams" 35 "${replay[@]}" "$traces/relay-resnet50-train.csv"
if [ "$backend" = cuda ]; then
    step "race" 20 ./fencepool-gpu race
    step "benchmark" 70 ./fencepool-gpu bench "$churn" "$traces/gpt2-train.csv"
    if [ $# -eq 1 ] && python3 -c 'import importlib.util as u; exit(not u.find_spec("torch"))'; then
        step "PyTorch" 65 python3 train.py
    else
        echo "== skipped: the training loop, which needs PyTorch, a C++ compiler and a real driver"
    fi
else
    echo "== skipped: the race, the benchmark and PyTorch, which are written for CUDA"
fi

if [ ${#failed[@]} -gt 0 ]; then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
echo "all passed in $SECONDS s"
