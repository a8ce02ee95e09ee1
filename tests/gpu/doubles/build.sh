#!/usr/bin/env bash
# Builds the doubles into target/doubles, after fetching whichever vendor's header is missing.
# CUDA_INCLUDE and HIP_INCLUDE name folders to take the headers from instead.
set -euo pipefail
cd "$(dirname "$0")"
target=$(realpath -m ../../../target)

if [ -z "${CUDA_INCLUDE:-}" ]; then
    export CUDA_INCLUDE=$target/cuda-headers/nvidia/cuda_runtime/include
    [ -f "$CUDA_INCLUDE/cuda.h" ] ||
        python3 -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
            --no-deps --target "$target/cuda-headers" 'nvidia-cuda-runtime-cu12==12.9.*'
fi

if [ -z "${HIP_INCLUDE:-}" ] && [ ! -f /usr/include/hip/hip_runtime_api.h ]; then
    # Unpacked, not installed: it needs no root, and would pull in a compiler.
    export HIP_INCLUDE=$target/hip-headers/usr/include
    if [ ! -d "$HIP_INCLUDE" ]; then
        mkdir -p "$target/hip-headers"
        (
            cd "$target/hip-headers"
            apt-get download -qq libamdhip64-dev ||
                { apt-get update -qq && apt-get download -qq libamdhip64-dev; }
            dpkg-deb --extract libamdhip64-dev_*.deb .
        )
    fi
fi

make --silent --jobs=2 OUT="$target/doubles"
