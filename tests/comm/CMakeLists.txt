shardwright_test(comm USES shard RANKS 1 4 SOURCES mesh_test.cpp sharp_test.cpp waits_test.cpp)
