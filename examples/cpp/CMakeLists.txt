cmake_minimum_required(VERSION 3.25)
project(regression LANGUAGES CXX)

find_package(shardwright REQUIRED)

add_executable(regression regression.cpp)
target_link_libraries(regression PRIVATE shardwright::shardwright)
