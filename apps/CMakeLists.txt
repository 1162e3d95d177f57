add_library(thaw_command_line STATIC command_line.cpp)
target_link_libraries(thaw_command_line PUBLIC thaw_base Boost::program_options)

thaw_program(thaw doctor.cpp main.cpp run.cpp run_request.cpp)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS THAW_VERSION="${PROJECT_VERSION}")
target_link_libraries(thaw PRIVATE libthaw thaw_command_line)
