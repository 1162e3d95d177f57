find_package(GTest REQUIRED)
include(GoogleTest)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
if(NOT THAW_FUZZ)
  # Optimising the tests would take longer than running them.
  add_compile_options(-O0)
endif()
set(native_label native)
if(THAW_SANITIZE)
  set(native_label sanitized)
  # Where addresses have 32 random bits, GCC 12's ASan may find a position-independent program in its heap's place.
  add_link_options(-no-pie)
endif()

add_library(test_fakes STATIC support/fake_driver.cpp support/files.cpp)
target_link_libraries(test_fakes PUBLIC thaw_devices)
add_subdirectory(fuzz)

add_library(test_support STATIC support/loopback.cpp support/processes.cpp support/program.cpp)
set_source_files_properties(support/program.cpp PROPERTIES COMPILE_DEFINITIONS
  "THAW_BUILD_DIR=\"${THAW_TESTED_BUILD}\";THAW_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")
target_link_libraries(test_support PUBLIC test_fakes GTest::gmock GTest::gtest_main)

add_library(test_images STATIC support/images.cpp)
target_link_libraries(test_images PUBLIC test_support libthaw nlohmann_json::nlohmann_json)

add_executable(native-tests
  apps/bad_input_test.cpp apps/mcp_test.cpp apps/mcp_tools_test.cpp apps/serve_http_test.cpp apps/serve_test.cpp
  base/base_test.cpp base/jail_test.cpp
  bench/results_test.cpp
  devices/block_test.cpp devices/event_loop_test.cpp devices/legacy_test.cpp devices/scratch_test.cpp
  devices/virtio_test.cpp devices/vsock_test.cpp
  fuzz/seeded_test.cpp
  project/layers_test.cpp
  sandbox/crash_test.cpp sandbox/dockerfile_test.cpp sandbox/files_test.cpp sandbox/formats_test.cpp
  sandbox/image_sources_test.cpp sandbox/image_store_test.cpp sandbox/images_test.cpp sandbox/library_test.cpp
  sandbox/mishaps.cpp sandbox/monitor_test.cpp sandbox/packing_test.cpp sandbox/policy_test.cpp sandbox/privacy_test.cpp
  sandbox/proxy_test.cpp sandbox/reports_test.cpp sandbox/runs_test.cpp sandbox/session_test.cpp sandbox/store_test.cpp
  sandbox/verify_test.cpp
  vmm/changes_test.cpp vmm/formats_test.cpp vmm/intel_test.cpp vmm/snapshot_test.cpp vmm/x86_test.cpp)
target_link_libraries(native-tests PRIVATE test_images thaw_monitor thaw_bench_results libthaw nlohmann_json::nlohmann_json)
target_link_libraries(native-tests PRIVATE fuzz_targets thaw_mcp thaw_service)
gtest_discover_tests(native-tests DISCOVERY_TIMEOUT 60 PROPERTIES LABELS ${native_label} TIMEOUT 120)

add_test(NAME microbenchmarks COMMAND thaw-microbench --benchmark_min_time=0.001)
set_tests_properties(microbenchmarks PROPERTIES LABELS native FAIL_REGULAR_EXPRESSION "ERROR OCCURRED")

add_test(NAME drivers COMMAND /usr/bin/python3 -B -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR}/drivers)
set_tests_properties(drivers PROPERTIES LABELS native TIMEOUT 600)

add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/project/check-install ${PROJECT_BINARY_DIR})
set_tests_properties(install PROPERTIES LABELS native TIMEOUT 300)
# So that the compiler and clang-tidy see this file with our settings too.
add_library(embedder OBJECT project/embedder/main.cpp)
target_link_libraries(embedder PRIVATE libthaw)

add_executable(script-tests project/with_kvm_test.cpp)
target_link_libraries(script-tests PRIVATE test_support)
gtest_discover_tests(script-tests PROPERTIES LABELS scripts RUN_SERIAL ON TIMEOUT 600)

# One test to ctest, so that the emulated host starts once.
add_executable(kvm-tests
  kvm/batch_test.cpp kvm/bench_test.cpp kvm/build_test.cpp kvm/cells_test.cpp kvm/cli_test.cpp kvm/code_test.cpp
  kvm/embedding_test.cpp kvm/files_test.cpp kvm/guest_test.cpp kvm/hostile_test.cpp kvm/images_test.cpp kvm/jail_test.cpp
  kvm/leaks_test.cpp kvm/limits_test.cpp kvm/live_test.cpp kvm/manual_test.cpp kvm/monitor_test.cpp kvm/mounts_test.cpp
  kvm/network_test.cpp kvm/restore_test.cpp kvm/run_test.cpp kvm/stored_test.cpp kvm/templates_test.cpp
  sandbox/mishaps.cpp)
target_link_libraries(kvm-tests PRIVATE test_images libthaw nlohmann_json::nlohmann_json ${SECCOMP_LIBRARY})
add_test(NAME kvm-tests COMMAND ${PROJECT_SOURCE_DIR}/scripts/with-kvm $<TARGET_FILE:kvm-tests>)
set_tests_properties(kvm-tests PROPERTIES
  LABELS kvm RUN_SERIAL ON TIMEOUT 3600 ENVIRONMENT THAW_HOME=${CMAKE_CURRENT_BINARY_DIR}/home)

# Most of a test file's compile time goes into the same templates. In a batch, files share their unnamed namespace.
option(THAW_BATCH_TESTS "Compile the tests' files in batches" ON)
set_target_properties(native-tests kvm-tests PROPERTIES UNITY_BUILD ${THAW_BATCH_TESTS} UNITY_BUILD_BATCH_SIZE 13)

# The real clients run natively, and start the hosts that they need one at a time.
add_test(NAME client-tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMAND ${CMAKE_CURRENT_BINARY_DIR}/clients/bin/python -B -m pytest -p no:cacheprovider --durations=30 tests/clients)
set_tests_properties(client-tests PROPERTIES
  LABELS kvm RUN_SERIAL ON TIMEOUT 3600
  ENVIRONMENT PYTHONDONTWRITEBYTECODE=1)
