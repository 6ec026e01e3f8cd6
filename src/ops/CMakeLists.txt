shardwright_layer(ops
  USES base
  SOURCES attention.cpp head_loss.cpp linear.cpp pointwise.cpp recompute.cpp reference_kernels.cpp
          attention_no_cuda.cpp kernels_no_cuda.cpp)
