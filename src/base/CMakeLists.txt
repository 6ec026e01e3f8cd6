shardwright_layer(base
  SOURCES error.cpp file_system.cpp log.cpp parallel.cpp random.cpp safetensors.cpp stream.cpp)
