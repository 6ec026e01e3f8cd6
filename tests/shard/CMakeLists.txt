shardwright_test(shard USES optim RANKS 1 2 3 4
  SOURCES engine_test.cpp schedule_test.cpp sink_test.cpp ../optim/lazy_step_test.cpp)
shardwright_test(module USES optim RANKS 2 SOURCES module_test.cpp)

# The manual's C++ examples, for module_test.cpp to include.
foreach(page cpp sharp)
  set(path "${PROJECT_SOURCE_DIR}/docs/${page}.md")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" text)
  string(REGEX REPLACE ".*```cpp\n([^`]*)```.*" "\\1" example "${text}")
  file(CONFIGURE OUTPUT "manual/${page}.inc" CONTENT "${example}" @ONLY)
endforeach()
target_include_directories(module_test SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
