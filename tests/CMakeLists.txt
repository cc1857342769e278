find_package(GTest CONFIG REQUIRED)

function(add_unit_tests name library)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ${library} GTest::gmock_main)
  target_compile_definitions(${name} PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
  target_precompile_headers(${name} PRIVATE <gmock/gmock.h>)
  # What is tested is in the libraries; optimising the tests themselves only slows the build.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

add_unit_tests(orchestrator_tests shardprof_orchestrator common/*.cpp orchestrator/*.cpp)

if(SHARDPROF_WORKER)
  add_unit_tests(worker_tests shardprof_worker_lib worker/*.cpp)
  target_precompile_headers(worker_tests PRIVATE <torch/csrc/jit/api/module.h>)
  add_library(probe_ops MODULE support/probe_ops.cpp)
  target_link_libraries(probe_ops PRIVATE torch)
endif()

# Every build knows the fuzzers, so that clang-tidy checks them; only one with Clang can link them.
add_custom_target(fuzzers)
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz/*.cpp)
foreach(source ${fuzzers})
  get_filename_component(name "${source}" NAME_WE)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL "${source}")
  target_link_libraries(fuzz_${name} PRIVATE shardprof_orchestrator -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
