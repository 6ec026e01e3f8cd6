add_executable(shardwright-rank rank_main.cpp)
shardwright_use_flags(shardwright-rank)
target_link_libraries(shardwright-rank PRIVATE shardwright)
shardwright_install(shardwright-rank bin)
