# A project of somebody else's, which knows thaw only as an installation.
cmake_minimum_required(VERSION 3.16)
project(embedder C CXX)
find_package(thaw 0.1 REQUIRED)

add_executable(from-cpp main.cpp)
target_link_libraries(from-cpp PRIVATE thaw::thaw)

add_executable(from-c main.c)
target_link_libraries(from-c PRIVATE thaw::c)
