cmake_minimum_required(VERSION 3.25)
project(shardwright VERSION 0.1.0 LANGUAGES CXX)

option(SHARDWRIGHT_TESTS "Build the C++ tests" OFF)
option(SHARDWRIGHT_PYTHON "Build the Python extension" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env
      "CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime" "${CCACHE}")
endif()

find_package(Libtorch REQUIRED)
find_package(Threads REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
include(Cuda)
include(Layers)

# Each layer uses only those before it.
set(layers base comm shard optim checkpoint ops model data train)
foreach(layer IN LISTS layers)
  add_subdirectory(src/${layer})
endforeach()

include(Package)
add_subdirectory(apps)
add_subdirectory(benchmarks)
if(SHARDWRIGHT_PYTHON)
  add_subdirectory(python/bindings)
endif()

if(SHARDWRIGHT_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  # tests/python tests the train layer, through the command.
  list(REMOVE_ITEM layers train)
  foreach(layer support ${layers})
    add_subdirectory(tests/${layer})
  endforeach()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    add_subdirectory(tests/fuzz)
  endif()
endif()
