add_executable(kernel_benchmark EXCLUDE_FROM_ALL kernels.cpp)
shardwright_use_flags(kernel_benchmark)
target_link_libraries(kernel_benchmark PRIVATE shardwright_ops shardwright_optim)

add_executable(attention_balance EXCLUDE_FROM_ALL attention_balance.cpp)
shardwright_use_flags(attention_balance)
target_link_libraries(attention_balance PRIVATE shardwright_ops)

add_executable(guard_benchmark EXCLUDE_FROM_ALL guards.cpp)
shardwright_use_flags(guard_benchmark)
target_link_libraries(guard_benchmark PRIVATE shardwright_train)

if(SHARDWRIGHT_TESTS)
  add_custom_target(check_kernels
    COMMAND kernels_test --gtest_brief=1
    COMMAND ops_test --gtest_brief=1
    COMMAND adamw_update_test --gtest_brief=1
    COMMAND kernel_benchmark
    USES_TERMINAL)
endif()
