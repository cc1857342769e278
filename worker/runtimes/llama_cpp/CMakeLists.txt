# The worker for GGUF files is a library that is preloaded into the user's own llama-completion. It
# is built with no header or library of llama.cpp's, and carries its own C++ runtime, since that
# program may use an older one.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(shardprof-llama MODULE ${sources} ../../openmp_registration.cpp)
target_link_libraries(shardprof-llama PRIVATE shardprof_common)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(shardprof-llama PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed
                    LINKER:--no-undefined "LINKER:--version-script=${exports}")
set_target_properties(shardprof-llama PROPERTIES LINK_DEPENDS "${exports}" SKIP_BUILD_RPATH ON
                      LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
compile_by_folder(shardprof-llama)
add_dependencies(shardprof shardprof-llama)
