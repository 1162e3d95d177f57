set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(embed-cpp embed.cpp)
target_link_libraries(embed-cpp PRIVATE libthaw)

add_executable(pool-cpp pool.cpp)
target_link_libraries(pool-cpp PRIVATE libthaw)

add_executable(embed-c embed.c)
target_link_libraries(embed-c PRIVATE thaw_shared)
