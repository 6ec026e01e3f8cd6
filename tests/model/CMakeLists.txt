shardwright_test(decoder USES train RANKS 1 2 SOURCES decoder_test.cpp)
