# Adds the program shardprof-worker<suffix> and its library, on the LibTorch that the target `torch` stands for.
function(add_worker suffix torch)
  set(folder "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  set(program_sources "${folder}/main.cpp" "${folder}/openmp_registration.cpp")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${folder}/*.cpp")
  list(REMOVE_ITEM sources ${program_sources} "${folder}/server.cpp")
  list(FILTER sources EXCLUDE REGEX "/runtimes/llama_cpp/")

  set(library shardprof_worker_lib${suffix})
  add_library(${library} STATIC ${sources})
  target_link_libraries(${library} PUBLIC shardprof_common ${torch}
                        PRIVATE nlohmann_json::nlohmann_json)
  target_precompile_headers(${library} PRIVATE <ATen/core/Tensor.h> <torch/csrc/jit/api/module.h>
                            <torch/csrc/jit/ir/ir.h>)
  compile_by_folder(${library})
  set_target_properties(${library} PROPERTIES POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden)

  set(shared shardprof-worker-library${suffix})
  add_library(${shared} SHARED "${folder}/server.cpp")
  target_link_libraries(${shared} PRIVATE ${library})
  target_link_options(${shared} PRIVATE "LINKER:--version-script=${folder}/exports.map")
  set_target_properties(${shared} PROPERTIES OUTPUT_NAME shardprof-worker${suffix}
                        LINK_DEPENDS "${folder}/exports.map"
                        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

  set(program shardprof-worker${suffix})
  add_executable(${program} ${program_sources})
  target_include_directories(${program} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${program} PRIVATE ${shared} ${CMAKE_DL_LIBS})
  # The wheel's LibTorch is the user's, and is not there when the program is linked.
  target_link_options(${program} PRIVATE LINKER:--allow-shlib-undefined)
  # OpenMP must find the shm_open of openmp_registration.cpp before the C library's.
  target_link_options(${program} PRIVATE "LINKER:--export-dynamic-symbol=shm_open")
  add_dependencies(shardprof ${program})
endfunction()
