cmake_minimum_required(VERSION 3.25)
project(thaw VERSION 0.1.0 LANGUAGES C CXX)

option(THAW_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(THAW_WERROR "Treat warnings as errors" OFF)
option(THAW_SANITIZE "Build with ASan and UBSan. Only for native-tests, since the programs are static" OFF)
option(THAW_FUZZ "Build the fuzzers, with the sanitizers. Needs Clang" OFF)
set(THAW_TESTED_BUILD ${PROJECT_BINARY_DIR} CACHE PATH "The build whose programs the tests start")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${THAW_WERROR})
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

# Designated initialisers leave members at their defaults on purpose.
add_compile_options(-Wall -Wextra -Wconversion -Wshadow -Wno-missing-field-initializers
                    -ffunction-sections -fdata-sections -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
add_link_options(-Wl,--gc-sections)

# Hardening. The C library checks buffer sizes only in optimised code, and some compilers preset a lower level.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-fstack-protector-strong -fstack-clash-protection -fcf-protection -D_GLIBCXX_ASSERTIONS)
string(APPEND CMAKE_CXX_FLAGS_RELEASE " -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=3")
add_link_options(-Wl,-z,relro,-z,now,-z,noexecstack)
include_directories(${PROJECT_SOURCE_DIR})

if(THAW_SANITIZE OR THAW_FUZZ)
  # Without the C library's checked calls, which would go round the sanitizers' own.
  set(CMAKE_CXX_FLAGS_RELEASE "-U_FORTIFY_SOURCE -g1")
  add_compile_options(-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()
if(THAW_FUZZ)
  add_compile_options(-O1 -fsanitize=fuzzer-no-link)
endif()

set(Boost_USE_STATIC_LIBS ON)
find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS program_options)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)
find_library(XXHASH_LIBRARY libxxhash.a REQUIRED)

# Our programs are static: dynamic linking would cost each of them about a millisecond on every run.
function(thaw_program name)
  add_executable(${name} ${ARGN})
  target_link_options(${name} PRIVATE -static-pie)
endfunction()

# For a target of many files, where reading these headers again for each is a quarter of the build.
function(thaw_precompile name)
  target_precompile_headers(${name} PRIVATE
    <algorithm> <chrono> <filesystem> <functional> <map> <memory> <mutex> <optional> <span> <string> <thread> <vector> ${ARGN})
endfunction()

add_subdirectory(base)
add_subdirectory(devices)
add_subdirectory(vmm)
add_subdirectory(guest)
add_subdirectory(sandbox)
add_subdirectory(apps)
add_subdirectory(bench)
if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(packaging)
endif()
if(THAW_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
