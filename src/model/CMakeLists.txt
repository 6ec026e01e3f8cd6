shardwright_layer(model
  USES ops shard
  SOURCES config.cpp decoder.cpp export.cpp layout.cpp projection.cpp rotary.cpp stored_weights.cpp
          weights.cpp)
