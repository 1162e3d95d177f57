add_library(thaw_mcp STATIC answer.cpp execution.cpp files.cpp lanes.cpp sandboxes.cpp server.cpp tools.cpp)
target_compile_definitions(thaw_mcp PRIVATE THAW_VERSION="${PROJECT_VERSION}")
target_link_libraries(thaw_mcp PUBLIC libthaw PRIVATE nlohmann_json::nlohmann_json)

target_sources(thaw PRIVATE mcp.cpp)
target_link_libraries(thaw PRIVATE thaw_mcp)
