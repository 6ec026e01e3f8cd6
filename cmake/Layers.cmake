# How a layer and its tests are declared. Every target shares one set of flags, so that all can
# share one precompiled header.

add_library(shardwright_fmt STATIC "${PROJECT_SOURCE_DIR}/cmake/fmt.cpp")
target_include_directories(shardwright_fmt SYSTEM PRIVATE "${SHARDWRIGHT_TORCH_ROOT}/include")
target_compile_options(shardwright_fmt PRIVATE -fPIC -fvisibility=hidden)

add_library(shardwright_flags INTERFACE)
target_include_directories(shardwright_flags INTERFACE
  "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_compile_options(shardwright_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fPIC>")
target_include_directories(shardwright_flags SYSTEM INTERFACE "${NLOHMANN_JSON_INCLUDE_DIR}")
target_link_libraries(shardwright_flags INTERFACE shardwright_fmt shardwright::torch Threads::Threads)

add_library(shardwright_pch OBJECT "${PROJECT_SOURCE_DIR}/cmake/precompiled.cpp")
target_link_libraries(shardwright_pch PRIVATE shardwright_flags)
target_precompile_headers(shardwright_pch PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/cmake/precompiled.h>")

# Each file would instantiate the same templates of libtorch, JSON and fmt, so a layer compiles three
# times as fast as one unit. The price: its files' private names must differ.
function(shardwright_compile_as_one target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SHARDWRIGHT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

function(shardwright_use_flags target)
  target_link_libraries(${target} PRIVATE shardwright_flags)
  target_precompile_headers(${target} REUSE_FROM shardwright_pch)
endfunction()

# shardwright_layer(NAME USES layers... SOURCES files... [CUDA_SOURCES files...]
#                   [NO_CUDA_SOURCES files...])
# CUDA_SOURCES join a CUDA build and NO_CUDA_SOURCES any other, so callers need no #ifdef.
function(shardwright_layer name)
  cmake_parse_arguments(arg "" "" "USES;SOURCES;CUDA_SOURCES;NO_CUDA_SOURCES" ${ARGN})
  set(target shardwright_${name})
  add_library(${target} STATIC ${arg_SOURCES})
  shardwright_use_flags(${target})
  shardwright_compile_as_one(${target})
  list(TRANSFORM arg_USES PREPEND shardwright_)
  target_link_libraries(${target} PUBLIC ${arg_USES})
  set_property(GLOBAL APPEND PROPERTY SHARDWRIGHT_LAYERS ${target})

  # A test may replace a back end's file as it links.
  set_source_files_properties(${arg_CUDA_SOURCES} ${arg_NO_CUDA_SOURCES} PROPERTIES
    SKIP_UNITY_BUILD_INCLUSION ON)
  if(NOT SHARDWRIGHT_WITH_CUDA)
    target_sources(${target} PRIVATE ${arg_NO_CUDA_SOURCES})
  elseif(arg_CUDA_SOURCES)
    target_sources(${target} PRIVATE ${arg_CUDA_SOURCES})
    target_link_libraries(${target} PRIVATE shardwright_cuda)
    list(FILTER arg_CUDA_SOURCES INCLUDE REGEX "\\.cu$")
    set_source_files_properties(${arg_CUDA_SOURCES} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  endif()
endfunction()

# shardwright_test(NAME USES layers... SOURCES files... [RANKS counts...])
# With RANKS, the program runs once for each count, as that many processes.
function(shardwright_test name)
  cmake_parse_arguments(arg "" "" "USES;SOURCES;RANKS" ${ARGN})
  set(target ${name}_test)
  add_executable(${target} ${arg_SOURCES})
  shardwright_compile_as_one(${target})
  shardwright_use_flags(${target})
  list(TRANSFORM arg_USES PREPEND shardwright_)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  target_link_libraries(${target} PRIVATE ${arg_USES} GTest::gmock)
  # Tests spend their time in libtorch, so optimising their own code would only slow the build.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  if(NOT arg_RANKS)
    target_link_libraries(${target} PRIVATE GTest::gtest_main)
    add_test(NAME ${name} COMMAND ${target})
    return()
  endif()
  target_link_libraries(${target} PRIVATE shardwright_rank_test_main)
  foreach(ranks IN LISTS arg_RANKS)
    add_test(NAME ${name}_on_${ranks} COMMAND ${target} --ranks ${ranks})
  endforeach()
endfunction()
