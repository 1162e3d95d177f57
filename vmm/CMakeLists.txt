find_library(SECCOMP_LIBRARY seccomp REQUIRED)
add_executable(compile-monitor-filter jail/compile_filter.cpp)
set_target_properties(compile-monitor-filter PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(compile-monitor-filter PRIVATE thaw_base ${SECCOMP_LIBRARY})
add_custom_command(OUTPUT filter.cpp COMMAND compile-monitor-filter filter.cpp DEPENDS compile-monitor-filter VERBATIM)

add_library(thaw_monitor STATIC
  board.cpp machine.cpp options.cpp pagemap.cpp prefetch.cpp ram.cpp snapshot.cpp vcpu_threads.cpp
  kvm/vcpu.cpp kvm/vm.cpp
  x86/boot.cpp x86/cpuid.cpp x86/msrs.cpp)
target_link_libraries(thaw_monitor PUBLIC thaw_devices)

add_library(thaw_monitor_client STATIC client/monitor.cpp)
target_link_libraries(thaw_monitor_client PUBLIC thaw_base)

thaw_program(thaw-vmm
  console.cpp control.cpp files.cpp main.cpp
  jail/jail.cpp ${CMAKE_CURRENT_BINARY_DIR}/filter.cpp
  standalone/jailed_monitor.cpp standalone/standalone.cpp)
target_link_libraries(thaw-vmm PRIVATE thaw_monitor thaw_monitor_client)
add_dependencies(thaw-vmm thaw-sweeper)
