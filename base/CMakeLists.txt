add_library(thaw_base STATIC io.cpp kvm_host.cpp sealed_file.cpp socket.cpp temp_folder.cpp text.cpp units.cpp)
set_target_properties(thaw_base PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(thaw_base PUBLIC ${XXHASH_LIBRARY})
