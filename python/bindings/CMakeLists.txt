find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_C MODULE WITH_SOABI ${sources})
# pybind11 must be the one that torch was built with, so it comes from torch's headers.
target_link_libraries(_C PRIVATE
  shardwright_flags shardwright "${Libtorch_LIBRARY_DIR}/libtorch_python.so")
shardwright_compile_as_one(_C)
target_precompile_headers(_C PRIVATE precompiled.h)
target_compile_options(_C PRIVATE -O1 -fvisibility=hidden)
shardwright_install(_C .)
