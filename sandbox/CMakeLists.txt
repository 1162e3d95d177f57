add_library(libthaw STATIC
  child_process.cpp code.cpp doctor.cpp guest.cpp init_client.cpp installation.cpp monitor.cpp operation.cpp operation_state.cpp
  process.cpp result.cpp sandbox.cpp session.cpp template_builder.cpp template_cache.cpp)
set_target_properties(libthaw PROPERTIES OUTPUT_NAME thaw)
target_compile_features(libthaw PUBLIC cxx_std_20)
target_include_directories(libthaw PUBLIC include)
target_link_libraries(libthaw PUBLIC thaw_base Threads::Threads PRIVATE nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})
