#!/bin/sh
# Builds the fuzzers and runs each, starting from the committed sample checkpoints.
#
#   tests/fuzz/run.sh BUILD_DIR [SECONDS]
#
# BUILD_DIR is a Clang build with SHARDWRIGHT_TESTS=ON. The corpus and any crash go to its fuzz/.
set -eu
build=${1:?usage: tests/fuzz/run.sh BUILD_DIR [SECONDS]}
samples=$(dirname "$0")/../checkpoint/samples

cmake --build "$build" --target manifest_fuzzer safetensors_fuzzer
for reader in manifest safetensors; do
  corpus=$build/fuzz/$reader
  mkdir -p "$corpus"
  find "$samples" -type f -name "*$reader*" | while read -r file; do
    cp "$file" "$corpus/sample-$(cksum < "$file" | tr ' ' -)"
  done
  # libtorch keeps its registries until the process ends, which would count as leaks.
  ASAN_OPTIONS=detect_leaks=0 "$build/tests/fuzz/${reader}_fuzzer" "$corpus" \
    -max_total_time="${2:-30}" -artifact_prefix="$build/fuzz/$reader-" -print_final_stats=1
done
