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

traces=traces churn=5000 growth=10240 sleep=1024 quick=()
if [ $# -eq 2 ]; then
    # For the stand-in drivers, which fill and copy on a CPU that may be busy.
    traces=traces/quick churn=500 growth=64 sleep=8 quick=(--quick)
fi

# Each step is a process of its own, so that a hang or a fault of the device stays with it. A limit
# is there to end a hang, and is many times what the step takes.
failed=()
step() {
    local name=$1 limit=$2 start=$SECONDS status=0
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
step "conformance" 180 ./fencepool-gpu conformance "$backend"
step "held streams" 90 ./fencepool-gpu holds "$backend"
step "replay on one stream" 180 "${replay[@]}" "$traces/gpt2-train.csv"
step "replay on several streams" 180 "${replay[@]}" "$traces/relay-resnet50-train.csv"
# Its live peak, 1% and 16 MiB.
[ $# -eq 2 ] || step "replay in a tight budget" 180 "${replay[@]}" --budget 1252MiB "$traces/relay-resnet50-train.csv"
if [ "$backend" = cuda ]; then
    step "contracts" 60 ./fencepool-gpu contracts
    step "calls that wait" 120 ./fencepool-gpu waits "${quick[@]}"
    step "race" 120 ./fencepool-gpu race
    step "graphs" 120 ./fencepool-gpu graphs
    step "growth" 120 ./fencepool-gpu growth "$growth"
    step "moving pages" 60 ./fencepool-gpu moves
    step "a buffer that grows" 60 ./fencepool-gpu growable
    step "sleep and wake" 120 ./fencepool-gpu sleep "$sleep"
    step "out of memory" 120 ./fencepool-gpu full
    step "benchmark of a churn" 180 ./fencepool-gpu churn "$churn"
    for trace in "$traces"/*.csv; do
        step "benchmark of $trace" 180 ./fencepool-gpu trace "$trace"
    done
    if [ $# -eq 1 ] && python3 -c 'import importlib.util as u; exit(not u.find_spec("torch"))'; then
        step "PyTorch" 300 python3 train.py
        # The checks fork, so no import may start the driver.
        export PYTHONPATH=$PWD PYTORCH_NVML_BASED_CUDA_CHECK=1
        step "PyTorch's calls" 900 python3 torch_checks/calls.py --jobs 4
        step "PyTorch's workloads" 900 python3 torch_checks/goals.py
    else
        echo "== skipped: the training loop, which needs PyTorch, a C++ compiler and a real driver"
    fi
else
    echo "== skipped: the other steps, which are written for CUDA"
fi

if [ ${#failed[@]} -gt 0 ]; then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
echo "all passed in $SECONDS s"
