add_library(thaw_base STATIC
  child_process.cpp error.cpp flow.cpp io.cpp kvm_host.cpp sealed_file.cpp socket.cpp temp_folder.cpp text.cpp
  units.cpp
  jail/cgroup.cpp jail/cgroup_tree.cpp jail/jailed_process.cpp)
target_link_libraries(thaw_base PUBLIC ${XXHASH_LIBRARY} ${MD_LIBRARY})

thaw_program(thaw-sweeper jail/sweeper.cpp)
