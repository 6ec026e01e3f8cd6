shardwright_layer(blocks
  USES parallel
  SOURCES adapter.cpp attention.cpp builder.cpp delta_net.cpp dropout.cpp experts.cpp gated_mlp.cpp
          latent_attention.cpp linear.cpp lora.cpp router.cpp router_load.cpp stack.cpp vocabulary.cpp)
