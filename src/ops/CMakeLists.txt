shardwright_layer(ops
  USES base comm
  SOURCES attention.cpp head_loss.cpp linear.cpp pointwise.cpp recompute.cpp reference_kernels.cpp
          context_attention.cpp context_gather.cpp context_layout.cpp context_route.cpp
          context_tiles.cpp
  CUDA_SOURCES attention_cuda.cpp context_kernels_cuda.cpp kernels_cuda.cpp cuda/fused_kernels.cpp
               cuda/cross_entropy.cu cuda/rms_norm.cu cuda/rope.cu cuda/swiglu.cu
  NO_CUDA_SOURCES attention_no_cuda.cpp context_kernels_no_cuda.cpp kernels_no_cuda.cpp)
