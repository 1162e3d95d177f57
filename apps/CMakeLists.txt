thaw_program(thaw command_line.cpp doctor.cpp main.cpp run.cpp run_request.cpp)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS THAW_VERSION="${PROJECT_VERSION}")
target_link_libraries(thaw PRIVATE libthaw Boost::program_options)
