add_library(thaw_monitor STATIC
  board.cpp console.cpp control.cpp machine.cpp options.cpp pagemap.cpp prefetch.cpp ram.cpp ram_files.cpp
  snapshot.cpp standalone.cpp vcpu_threads.cpp vsock_listener.cpp
  kvm/vcpu.cpp kvm/vm.cpp
  x86/boot.cpp x86/cpuid.cpp x86/kernel_loader.cpp x86/mp_table.cpp x86/msrs.cpp)
target_link_libraries(thaw_monitor PUBLIC thaw_devices)

thaw_program(thaw-vmm main.cpp)
target_link_libraries(thaw-vmm PRIVATE thaw_monitor)
