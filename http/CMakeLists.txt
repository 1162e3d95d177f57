find_library(Z_LIBRARY libz.a REQUIRED)
add_library(thaw_http STATIC
  bodies.cpp exchange.cpp listener.cpp message.cpp workers.cpp)
target_link_libraries(thaw_http PUBLIC thaw_base Threads::Threads PRIVATE ${Z_LIBRARY})
