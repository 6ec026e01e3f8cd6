# libFuzzer targets, which need Clang and are built only on request: see run.sh.
# The readers are compiled again here, so that the library itself carries no instrumentation.

set(sanitizers address,undefined)
set(base "${PROJECT_SOURCE_DIR}/src/base")
set(checkpoint "${PROJECT_SOURCE_DIR}/src/checkpoint")

add_library(fuzzed_readers OBJECT EXCLUDE_FROM_ALL
  ${base}/file_system.cpp ${base}/safetensors.cpp ${checkpoint}/checksum.cpp ${checkpoint}/cut.cpp
  ${checkpoint}/manifest.cpp ${checkpoint}/pieces.cpp ${checkpoint}/state.cpp)
target_include_directories(fuzzed_readers SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
target_link_libraries(fuzzed_readers PUBLIC shardwright_flags)
set_target_properties(fuzzed_readers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # lint them once
target_compile_options(fuzzed_readers PUBLIC
  -O1 -gline-tables-only -fsanitize=fuzzer-no-link,${sanitizers} -fno-sanitize-recover=all)

foreach(reader manifest safetensors)
  add_executable(${reader}_fuzzer EXCLUDE_FROM_ALL ${reader}_fuzzer.cpp)
  # The library supplies whatever the readers call in other files.
  target_link_libraries(${reader}_fuzzer PRIVATE fuzzed_readers shardwright)
  target_link_options(${reader}_fuzzer PRIVATE -fsanitize=fuzzer,${sanitizers})
endforeach()
