add_library(thaw_mcp STATIC answer.cpp execution.cpp files.cpp lanes.cpp sandboxes.cpp server.cpp tools.cpp)
set_source_files_properties(server.cpp PROPERTIES COMPILE_DEFINITIONS THAW_VERSION="${PROJECT_VERSION}")
target_link_libraries(thaw_mcp PUBLIC libthaw PRIVATE nlohmann_json::nlohmann_json)
thaw_precompile(thaw_mcp <nlohmann/json.hpp>)

target_sources(thaw PRIVATE mcp.cpp)
target_link_libraries(thaw PRIVATE thaw_mcp)
