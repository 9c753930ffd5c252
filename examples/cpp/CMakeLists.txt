cmake_minimum_required(VERSION 3.25)
project(foveal_example LANGUAGES CXX)

find_package(foveal 0.1 REQUIRED)

add_executable(causal_attention causal_attention.cpp)
target_link_libraries(causal_attention PRIVATE foveal::foveal)
