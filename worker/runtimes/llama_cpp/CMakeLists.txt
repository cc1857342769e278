set(where NO_CACHE)
if(SHARDPROF_LLAMA_CPP)
  list(APPEND where PATHS "${SHARDPROF_LLAMA_CPP}" NO_DEFAULT_PATH REQUIRED)
endif()
find_path(llama_headers llama.h PATH_SUFFIXES include ${where})
find_path(ggml_headers gguf.h PATH_SUFFIXES include ggml/include ${where})
foreach(name llama ggml ggml-base)
  find_library(${name}_library ${name} PATH_SUFFIXES lib lib64 build/bin ${where})
  list(APPEND libraries "${${name}_library}")
endforeach()
if(NOT llama_headers OR NOT llama_library)
  message(WARNING "No llama.cpp was found, so GGUF files cannot be profiled; all else will work. "
                  "-DSHARDPROF_LLAMA=OFF silences this.")
  return()
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${libraries})
cmake_path(GET llama_library PARENT_PATH library_folder)

# The headers have no version, so the library is asked for that which they came with.
try_run(status has_built SOURCE_FROM_CONTENT version.cpp [[
  #include <cstdio>
  extern "C" const char* ggml_version();
  int main() { std::fputs(ggml_version(), stdout); }]]
  NO_CACHE LINK_LIBRARIES "${ggml-base_library}" LINK_OPTIONS "-Wl,-rpath,${library_folder}"
  RUN_OUTPUT_VARIABLE ggml_version)
if(NOT has_built OR NOT status EQUAL 0)
  message(FATAL_ERROR "The llama.cpp in ${library_folder} is too old, or cannot be loaded.")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(shardprof-llama-worker ${sources} ../../openmp_registration.cpp)
target_include_directories(shardprof-llama-worker SYSTEM BEFORE PRIVATE "${llama_headers}"
                           "${ggml_headers}")
target_compile_definitions(shardprof-llama-worker PRIVATE SHARDPROF_GGML_VERSION="${ggml_version}")
target_link_libraries(shardprof-llama-worker PRIVATE shardprof_common ${libraries})
target_link_options(shardprof-llama-worker PRIVATE "LINKER:--export-dynamic-symbol=shm_open")
# With the newer tags, LD_LIBRARY_PATH can name another build of the same version.
target_link_options(shardprof-llama-worker PRIVATE "LINKER:--enable-new-dtags")
if(SHARDPROF_LLAMA_CPP)
  target_link_options(shardprof-llama-worker BEFORE PRIVATE "LINKER:-rpath,${library_folder}")
endif()
compile_by_folder(shardprof-llama-worker)
add_dependencies(shardprof shardprof-llama-worker)
