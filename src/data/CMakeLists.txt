shardwright_layer(data USES base
  SOURCES megatron_file.cpp mix.cpp packing.cpp sample_order.cpp token_file.cpp)
