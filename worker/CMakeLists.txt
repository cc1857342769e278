find_package(Torch REQUIRED GLOBAL)
if(Torch_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "LibTorch 2.10 or newer is needed; found ${Torch_VERSION} in ${Torch_DIR}")
endif()

set(program_sources "${CMAKE_CURRENT_SOURCE_DIR}/main.cpp"
                    "${CMAKE_CURRENT_SOURCE_DIR}/openmp_registration.cpp")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${program_sources})

add_library(shardprof_worker_lib STATIC ${sources})
target_link_libraries(shardprof_worker_lib PUBLIC shardprof_common torch
                      PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_precompile_headers(shardprof_worker_lib PRIVATE <ATen/core/Tensor.h>
                          <torch/csrc/jit/api/module.h> <torch/csrc/jit/ir/ir.h>)

add_executable(shardprof-worker ${program_sources})
target_link_libraries(shardprof-worker PRIVATE shardprof_worker_lib)
# OpenMP must find the shm_open of openmp_registration.cpp before the C library's.
target_link_options(shardprof-worker PRIVATE "LINKER:--export-dynamic-symbol=shm_open")
