shardwright_test(base USES base SOURCES file_system_test.cpp safetensors_test.cpp)
