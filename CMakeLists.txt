cmake_minimum_required(VERSION 3.25)
project(shardprof VERSION 0.1.0 LANGUAGES CXX)

option(SHARDPROF_TESTS "Build the tests (needs GoogleTest)" OFF)
option(SHARDPROF_WORKER "Build the worker (needs LibTorch)" ON)
option(SHARDPROF_FUZZ "Build the fuzzers (needs Clang and SHARDPROF_TESTS)" OFF)
option(SHARDPROF_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(SHARDPROF_WERROR "Treat compiler warnings as errors" OFF)
option(SHARDPROF_TIDY "Add the target `tidy`, which runs clang-tidy on every source" OFF)
set(SHARDPROF_PYTHON "" CACHE FILEPATH "Python that runs the exporter; by default python3 on PATH")

include(cmake/compiler.cmake)

find_package(Boost 1.88 CONFIG REQUIRED COMPONENTS process)
find_package(nlohmann_json 3.11 REQUIRED)

add_subdirectory(common)
if(SHARDPROF_WORKER)
  add_subdirectory(worker)
endif()
add_subdirectory(orchestrator)

if(SHARDPROF_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(SHARDPROF_TIDY)
  include(cmake/tidy.cmake)
endif()
