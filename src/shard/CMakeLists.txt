shardwright_layer(shard
  USES comm
  SOURCES buffer_pool.cpp engine.cpp gather_plan.cpp gradient_bucket.cpp gradient_sink.cpp
          markers.cpp module.cpp
          parameter.cpp reduce_plan.cpp scheduler.cpp scheduler_backward.cpp unit.cpp wrap_policy.cpp)
