target_sources(thaw PRIVATE handover.cpp)

# What needs no guest, and so is tested natively.
find_library(Z_LIBRARY libz.a REQUIRED)
add_library(thaw_http STATIC
  http/bodies.cpp http/exchange.cpp http/listener.cpp http/message.cpp http/parser.cpp times.cpp workers.cpp)
target_link_libraries(thaw_http PUBLIC thaw_base Threads::Threads PRIVATE ${Z_LIBRARY})

add_library(thaw_service STATIC
  attendant.cpp cells.cpp fields.cpp fleet.cpp hosted.cpp job.cpp launcher.cpp log.cpp machine.cpp service.cpp shelf.cpp
  tally.cpp
  routes/call.cpp routes/connect.cpp routes/filesystem.cpp routes/interpreter.cpp routes/listings.cpp routes/ports.cpp
  routes/processes.cpp routes/runs.cpp routes/sandbox_json.cpp routes/sandboxes.cpp routes/transfers.cpp
  routes/visitor.cpp)
target_link_libraries(thaw_service PUBLIC thaw_http libthaw nlohmann_json::nlohmann_json ${MD_LIBRARY})

thaw_program(thaw-serve main.cpp ../options.cpp)
target_link_libraries(thaw-serve PRIVATE thaw_service thaw_command_line)
