find_library(Z_LIBRARY libz.a REQUIRED)
add_library(thaw_http STATIC
  bodies.cpp exchange.cpp listener.cpp message.cpp workers.cpp)
target_link_libraries(thaw_http PUBLIC thaw_base Threads::Threads PRIVATE ${Z_LIBRARY})
# Beast asserts that an empty chunked body has arrived whole, so a client could abort a build that keeps assertions.
target_compile_definitions(thaw_http PRIVATE BOOST_DISABLE_ASSERTS)
