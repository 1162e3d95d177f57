target_sources(libthaw PRIVATE
  account.cpp image_store.cpp images.cpp import.cpp settings.cpp warm_up.cpp
  build/builder.cpp build/context.cpp build/dockerfile.cpp build/plan.cpp build/step_cache.cpp build/steps.cpp
  build/words.cpp)

# A program of its own, so that no parser of archives is in `thaw` or in an embedder.
thaw_program(thaw-packer
  packer/erofs.cpp packer/erofs_reader.cpp packer/fittings.cpp packer/folder.cpp packer/main.cpp packer/oci.cpp
  packer/progress.cpp packer/skopeo.cpp packer/step.cpp packer/stream.cpp packer/tar.cpp packer/tree.cpp)
target_link_libraries(thaw-packer PRIVATE libthaw nlohmann_json::nlohmann_json)
foreach(name archive bz2 lzma z zstd)
  find_library(PACKER_${name}_LIBRARY lib${name}.a REQUIRED)
  target_link_libraries(thaw-packer PRIVATE ${PACKER_${name}_LIBRARY})
endforeach()
