# The stand-in GPU: see docs/stand-in.md. Only its operators' half links torch.

function(stand_in_library target)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/stand-in")
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  target_include_directories(${target} SYSTEM PRIVATE
    $<TARGET_PROPERTY:shardwright_cuda,INTERFACE_INCLUDE_DIRECTORIES>)
endfunction()

stand_in_library(stand_in_device
  device/address_space.cpp device/cublaslt.cpp device/driver.cpp device/fence.cpp device/kernels.cpp
  device/libraries.cpp device/log.cpp device/memory.cpp device/nccl.cpp device/races.cpp
  device/runtime.cpp device/settings.cpp device/streams.cpp)
# torch opens the driver by this name.
set_target_properties(stand_in_device PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_compile_options(stand_in_device PRIVATE -Wall)
# For torch's number formats, which are headers alone.
target_include_directories(stand_in_device SYSTEM PRIVATE "${SHARDWRIGHT_TORCH_ROOT}/include")

stand_in_library(stand_in_aten aten/attention.cpp aten/flop.cpp aten/operators.cpp aten/substitutes.cpp)
shardwright_use_flags(stand_in_aten)
shardwright_compile_as_one(stand_in_aten)
target_link_libraries(stand_in_aten PRIVATE shardwright_cuda)
set_target_properties(stand_in_aten PROPERTIES DEFINE_SYMBOL "")  # the precompiled header has none

add_library(stand_in_traced OBJECT ../ops/emulation/kernels.cpp)
target_link_libraries(stand_in_traced PRIVATE shardwright_emulated_cuda)
target_compile_options(stand_in_traced PRIVATE -fsanitize=thread -fvisibility=hidden)
set_target_properties(stand_in_traced PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # lint them once

stand_in_library(stand_in_kernels kernels/own_kernel.cpp kernels/tracing.cpp
  $<TARGET_OBJECTS:stand_in_traced> $<TARGET_OBJECTS:shardwright_fibers>)
target_compile_options(stand_in_kernels PRIVATE -Wall -fvisibility=hidden)
target_link_options(stand_in_kernels PRIVATE "LINKER:--wrap=memcpy,--wrap=memmove,--wrap=memset")

stand_in_library(mock_flash3 mock_flash3.cpp)
shardwright_use_flags(mock_flash3)
set_target_properties(mock_flash3 PROPERTIES DEFINE_SYMBOL "")

add_custom_target(stand_in DEPENDS stand_in_device stand_in_aten stand_in_kernels mock_flash3)

# stand_in_test(NAME WORDS...) gives the words to scripts/stand-in.
function(stand_in_test name)
  add_test(NAME ${name}_on_stand_in COMMAND "${PROJECT_SOURCE_DIR}/scripts/stand-in" ${ARGN})
  set_tests_properties(${name}_on_stand_in PROPERTIES ENVIRONMENT "STAND_IN_BUILD=${PROJECT_BINARY_DIR}")
endfunction()

foreach(name adamw_update kernels ops snapshot)
  stand_in_test(${name} $<TARGET_FILE:${name}_test> --gtest_filter=*/cuda_*)
endforeach()
foreach(name comm context decoder module shard)
  stand_in_test(${name} $<TARGET_FILE:${name}_test> --ranks 2 --device cuda)
endforeach()
stand_in_test(context_of_4 $<TARGET_FILE:context_test> --ranks 4 --device cuda --gtest_filter=-*Memory*)

# Its races are on purpose, so the script's own status is no verdict.
add_executable(own_kernels_test own_kernels_test.cpp)
shardwright_use_flags(own_kernels_test)
target_include_directories(own_kernels_test PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(own_kernels_test PRIVATE shardwright_ops shardwright_optim GTest::gmock GTest::gtest_main)
stand_in_test(own_kernels --keep-going $<TARGET_FILE:own_kernels_test>)
set_tests_properties(own_kernels_on_stand_in PROPERTIES PASS_REGULAR_EXPRESSION "PASSED  . 2 tests")
