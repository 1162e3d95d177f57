add_library(libthaw STATIC
  backend.cpp command.cpp doctor.cpp execution.cpp folder_check.cpp guest.cpp host_memory.cpp init_client.cpp
  installation.cpp manifest.cpp masker.cpp monitor.cpp operation.cpp operation_state.cpp process.cpp reports.cpp result.cpp
  sandbox.cpp scratch_disk.cpp script.cpp session.cpp store.cpp stored_files.cpp sums.cpp template_builder.cpp
  template_cache.cpp verify.cpp
  files/artifacts.cpp files/copy.cpp files/destination.cpp files/guest_files.cpp files/sandbox_files.cpp
  files/streams.cpp mounts/fingerprint.cpp mounts/mounts.cpp mounts/pack_cache.cpp
  live/client.cpp live/garbage.cpp live/listing.cpp live/live.cpp live/protocol.cpp)
set_target_properties(libthaw PROPERTIES OUTPUT_NAME thaw POSITION_INDEPENDENT_CODE ON)
target_compile_features(libthaw PUBLIC cxx_std_20)
target_include_directories(libthaw PUBLIC include)
target_link_libraries(libthaw PUBLIC thaw_base Threads::Threads PRIVATE nlohmann_json::nlohmann_json)
add_subdirectory(images)
add_subdirectory(network)
add_subdirectory(runs)
add_subdirectory(c)

thaw_program(thaw-keeper live/keeper.cpp live/main.cpp)
target_link_libraries(thaw-keeper PRIVATE libthaw)
