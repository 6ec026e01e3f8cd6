shardwright_test(plan USES train SOURCES plan_test.cpp)
