add_library(thaw_command_line STATIC command_line.cpp)
target_link_libraries(thaw_command_line PUBLIC thaw_base Boost::program_options)

thaw_program(thaw
  batch.cpp doctor.cpp eval.cpp image.cpp live.cpp main.cpp options.cpp replay.cpp report.cpp run.cpp shell.cpp
  verify.cpp)
target_compile_definitions(thaw PRIVATE THAW_VERSION="${PROJECT_VERSION}")
target_link_libraries(thaw PRIVATE libthaw thaw_command_line)
add_subdirectory(mcp)
add_subdirectory(serve)
