# Each target is a library, which serves both a seeded test and a fuzzer. A fuzzer builds only what it needs.
add_library(fuzz_targets INTERFACE)
function(fuzz_target name library)
  add_library(fuzz_${name} STATIC ${name}.cpp ${ARGN})
  target_link_libraries(fuzz_${name} PUBLIC test_fakes ${library})
  target_link_libraries(fuzz_targets INTERFACE fuzz_${name})
  if(THAW_FUZZ)
    add_executable(fuzz-${name} entry.cpp)
    target_compile_definitions(fuzz-${name} PRIVATE THAW_FUZZ_TARGET=${name})
    target_link_libraries(fuzz-${name} PRIVATE fuzz_${name} -fsanitize=fuzzer)
  endif()
endfunction()

fuzz_target(virtqueue thaw_devices)
fuzz_target(block thaw_devices)
fuzz_target(vsock thaw_devices)
fuzz_target(kernel thaw_monitor)
fuzz_target(snapshot thaw_monitor)
fuzz_target(protocol libthaw reports.cpp session.cpp)

# So that the compiler and clang-tidy see this file in every build.
add_library(fuzz_entry OBJECT entry.cpp)
target_compile_definitions(fuzz_entry PRIVATE THAW_FUZZ_TARGET=virtqueue)
