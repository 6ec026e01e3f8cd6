shardwright_layer(data USES base SOURCES packing.cpp sample_order.cpp token_file.cpp)
