shardwright_test(checkpoint USES checkpoint
  SOURCES support.cpp cut_test.cpp damage_test.cpp fault_test.cpp folder_test.cpp state_test.cpp)
target_compile_definitions(checkpoint_test PRIVATE
  SHARDWRIGHT_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/samples")
shardwright_test(snapshot USES checkpoint SOURCES snapshot_test.cpp)
