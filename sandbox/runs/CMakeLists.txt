find_library(MD_LIBRARY libmd.a REQUIRED)

target_sources(libthaw PRIVATE
  batch.cpp bytes.cpp cache.cpp feeder.cpp inputs.cpp pool.cpp provenance.cpp record_file.cpp replay.cpp
  request_json.cpp run.cpp splitter.cpp)
target_link_libraries(libthaw PRIVATE ${MD_LIBRARY})
