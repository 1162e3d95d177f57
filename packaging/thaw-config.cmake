# For find_package(thaw): thaw::thaw is the library for C++, and thaw::c the one for C.
if(TARGET thaw::thaw)
  return()
endif()

# The real path, since this file may have been reached through /lib, which is a link into /usr.
get_filename_component(thaw_PREFIX "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(thaw_PREFIX "${thaw_PREFIX}/../../.." ABSOLUTE)

add_library(thaw::thaw SHARED IMPORTED)
set_target_properties(thaw::thaw PROPERTIES
  IMPORTED_LOCATION "${thaw_PREFIX}/lib/libthaw++.so"
  INTERFACE_INCLUDE_DIRECTORIES "${thaw_PREFIX}/include"
  INTERFACE_COMPILE_FEATURES cxx_std_20)

add_library(thaw::c SHARED IMPORTED)
set_target_properties(thaw::c PROPERTIES
  IMPORTED_LOCATION "${thaw_PREFIX}/lib/libthaw.so"
  INTERFACE_INCLUDE_DIRECTORIES "${thaw_PREFIX}/include")
