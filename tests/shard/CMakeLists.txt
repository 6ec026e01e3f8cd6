shardwright_test(shard USES optim RANKS 1 2 3 4 SOURCES engine_test.cpp schedule_test.cpp sink_test.cpp)
shardwright_test(module USES optim RANKS 2 SOURCES module_test.cpp)
