target_sources(libthaw PRIVATE address.cpp gateway.cpp network.cpp policy.cpp tunnel.cpp)

# Unlike our other programs it is not static, since only the host's own C library looks names up as the host does.
add_executable(thaw-proxy
  proxy/confinement.cpp proxy/egress.cpp proxy/ledger.cpp proxy/main.cpp proxy/relay.cpp proxy/request.cpp
  proxy/upstream.cpp)
target_link_libraries(thaw-proxy PRIVATE libthaw Boost::headers)
target_link_options(thaw-proxy PRIVATE -static-libstdc++ -static-libgcc)
