shardwright_test(comm USES comm RANKS 1 4 SOURCES mesh_test.cpp)
