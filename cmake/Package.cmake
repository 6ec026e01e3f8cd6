# The shared library, made of all layers, and the CMake package that describes it.

include(CMakePackageConfigHelpers)

# Where an installed file finds torch: beside the Python package first, else where it was built.
function(shardwright_install target destination)
  file(RELATIVE_PATH prefix "/prefix/${destination}" "/prefix")
  set(site "$ORIGIN/${prefix}/..")
  set_target_properties(${target} PROPERTIES
    INSTALL_RPATH "$ORIGIN/${prefix}/lib;${site}/torch/lib;${site}/nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib"
    INSTALL_RPATH_USE_LINK_PATH ON)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "${Libtorch_LIBRARY_DIR}")
  install(TARGETS ${target} ${ARGN} DESTINATION ${destination})
endfunction()

get_property(layer_targets GLOBAL PROPERTY SHARDWRIGHT_LAYERS)
add_library(shardwright SHARED)
foreach(layer IN LISTS layer_targets)
  target_sources(shardwright PRIVATE $<TARGET_OBJECTS:${layer}>)
endforeach()
set_target_properties(shardwright PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(shardwright PUBLIC shardwright::torch PRIVATE Threads::Threads)
if(SHARDWRIGHT_WITH_CUDA)
  target_link_libraries(shardwright PRIVATE shardwright_cuda)
endif()
target_include_directories(shardwright INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")

shardwright_install(shardwright lib EXPORT shardwright-targets)
install(DIRECTORY include/shardwright DESTINATION include)

set(package_dir lib/cmake/shardwright)
install(EXPORT shardwright-targets NAMESPACE shardwright:: DESTINATION ${package_dir})
configure_file(cmake/shardwright-config.cmake.in shardwright-config.cmake @ONLY)
write_basic_package_version_file(shardwright-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/FindLibtorch.cmake "${PROJECT_BINARY_DIR}/shardwright-config.cmake"
              "${PROJECT_BINARY_DIR}/shardwright-config-version.cmake" DESTINATION ${package_dir})

file(WRITE "${PROJECT_BINARY_DIR}/torch-version.txt" "${Libtorch_VERSION}\n")
install(FILES "${PROJECT_BINARY_DIR}/torch-version.txt" DESTINATION lib)
