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

add_custom_target(stand_in DEPENDS stand_in_device stand_in_aten stand_in_kernels)
