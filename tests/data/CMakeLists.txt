shardwright_test(data USES data SOURCES data_test.cpp)
