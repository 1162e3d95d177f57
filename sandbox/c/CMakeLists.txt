target_sources(libthaw PRIVATE handles.cpp job.cpp job_json.cpp live.cpp sandbox.cpp)

# From the objects rather than the archives, whose static dependencies need not be position-independent.
add_library(thaw_shared SHARED $<TARGET_OBJECTS:libthaw> $<TARGET_OBJECTS:thaw_base>)
set_target_properties(thaw_shared PROPERTIES
  OUTPUT_NAME thaw SOVERSION 0 LINKER_LANGUAGE CXX LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_dependencies(thaw_shared libthaw)
target_include_directories(thaw_shared PUBLIC ../include)
target_link_libraries(thaw_shared PRIVATE Threads::Threads md xxhash)
target_link_options(thaw_shared PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
