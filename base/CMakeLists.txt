add_library(thaw_base STATIC io.cpp kvm_host.cpp socket.cpp text.cpp units.cpp)
