#!/usr/bin/env bash
# Builds the stand-in for the PyTorch of $PYTHON, and prints the folder that it is in.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")"
torch=$("${PYTHON:-python3}" -c '
import importlib.util, sys
found = importlib.util.find_spec("torch") or sys.exit("this Python has no PyTorch: set PYTHON")
print(found.submodule_search_locations[0])')
packages=$("${PYTHON:-python3}" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
if [ ! -e "$packages/nvidia/cu13/include/cuda.h" ]; then
    echo "the stand-in needs a PyTorch that was built for CUDA 13, as PyPI's is" >&2
    exit 2
fi

pool=../../../../src/backend/cuda/api.rs
key=$({ echo "$torch" && cat "$torch/version.py" ./*.?pp build.sh $pool; } | sha256sum)
out=$(realpath -m "../../../../target/torch-stand-in/${key:0:16}")
echo "$out"
[ ! -e "$out/libcuda.so.1" ] || exit 0
mkdir -p "$out"
scratch=$(mktemp -d "$out/build.XXXXXX")
trap 'rm -r "$scratch"' EXIT

# What PyTorch imports succeeds, but for the libraries' answers about their versions, which need no
# device. What else the pool looks for is not supported.
nm -D --undefined-only "$torch"/lib/*.so | awk '{ sub(/@.*/, "", $2); print $2 }' |
    grep -E '^(__cuda|cu)' | grep -Ev 'Get(Cudart)?Version$|GetProperty$' | sort -u >"$scratch/imported"
{
    sed 's/.*/__attribute__((weak)) long &(void) { return 0; }/' "$scratch/imported"
    grep -oE '\bcu[A-Z]\w+' $pool | sort -u | comm -23 - "$scratch/imported" |
        sed 's/.*/__attribute__((weak)) long &(void) { return 801; }/'
} | "${CC:-cc}" -O1 -fPIC -x c -c - -o "$scratch/stubs.o"
# NVIDIA's wheels leave out the headers in crt/, and Triton's has them. As one unit it builds faster.
printf '#include "%s"\n' ./*.cpp |
    "${CXX:-c++}" -std=c++20 -O2 -Wall -Wextra -Werror -shared -fPIC -Wl,-soname,libcuda.so.1,-Bsymbolic \
        -isystem "$packages/nvidia/cu13/include" -idirafter "$packages/triton/backends/nvidia/include" \
        -x c++ - -x none "$scratch/stubs.o" -ldl -o "$scratch/libcuda.so.1"
ln -sf libcuda.so.1 "$out/libcuda.so"
mv "$scratch/libcuda.so.1" "$out"
