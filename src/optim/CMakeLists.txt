shardwright_layer(optim
  USES shard
  SOURCES adamw.cpp gradient_norm.cpp schedule.cpp
          adamw_update.cpp adamw_update_cpu.cpp adamw_update_reference.cpp
          adamw_update_no_cuda.cpp)

# GCC vectorises these loops only at -O3. Without fused multiply-adds, every processor and vector
# width gives the same bits.
set_source_files_properties(adamw_update_cpu.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")
