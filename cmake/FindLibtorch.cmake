# Defines shardwright::torch, the libtorch inside an installed torch package.
#
# torch's own CMake package is not used: with a CUDA build of torch it demands a CUDA toolkit,
# even of a program that has no kernels.
#
#   In:  SHARDWRIGHT_TORCH_ROOT  the package's folder; by default Python_EXECUTABLE is asked
#   Out: Libtorch_VERSION, Libtorch_HAS_CUDA, Libtorch_CUDA_VERSION, Libtorch_LIBRARY_DIR

if(NOT SHARDWRIGHT_TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_torch.py"
    OUTPUT_VARIABLE SHARDWRIGHT_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${SHARDWRIGHT_TORCH_ROOT}/version.py")
  message(FATAL_ERROR "torch was not found. Install it for ${Python_EXECUTABLE}, or set "
                      "SHARDWRIGHT_TORCH_ROOT to the folder of an installed torch package.")
endif()

# Another torch in the same folder makes the next build configure again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${SHARDWRIGHT_TORCH_ROOT}/version.py")
file(STRINGS "${SHARDWRIGHT_TORCH_ROOT}/version.py" version_line REGEX "^__version__ *=")
string(REGEX REPLACE ".*['\"]([^'\"]+)['\"].*" "\\1" Libtorch_VERSION "${version_line}")
if(Libtorch_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torch ${Libtorch_VERSION} is too old: install 2.11 or newer.")
endif()

set(Libtorch_LIBRARY_DIR "${SHARDWRIGHT_TORCH_ROOT}/lib")
set(Libtorch_HAS_CUDA OFF)
if(EXISTS "${Libtorch_LIBRARY_DIR}/libtorch_cuda.so")
  set(Libtorch_HAS_CUDA ON)
  file(STRINGS "${SHARDWRIGHT_TORCH_ROOT}/version.py" cuda_line REGEX "^cuda[ :=]")
  string(REGEX MATCH "[0-9]+\\.[0-9]+" Libtorch_CUDA_VERSION "${cuda_line}")
endif()

if(NOT TARGET shardwright::torch)
  add_library(shardwright::torch INTERFACE IMPORTED)
  target_include_directories(shardwright::torch INTERFACE
    "${SHARDWRIGHT_TORCH_ROOT}/include"
    "${SHARDWRIGHT_TORCH_ROOT}/include/torch/csrc/api/include")
  target_link_libraries(shardwright::torch INTERFACE
    "${Libtorch_LIBRARY_DIR}/libtorch_cpu.so" "${Libtorch_LIBRARY_DIR}/libc10.so")
  target_compile_definitions(shardwright::torch INTERFACE USE_DISTRIBUTED)
  target_compile_features(shardwright::torch INTERFACE cxx_std_20)
  # torch's libraries find their own dependencies when they are loaded.
  target_link_options(shardwright::torch INTERFACE "LINKER:--allow-shlib-undefined")
endif()
set(Libtorch_FOUND ON)
