shardwright_test(adamw_update USES optim SOURCES adamw_update_test.cpp)
