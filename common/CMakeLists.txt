find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(LIBZIP_INCLUDE_DIR zip.h REQUIRED)
find_library(LIBZIP_LIBRARY zip REQUIRED)
# Before glibc 2.34, which the wheel supports, threads are a library of their own.
find_package(Threads REQUIRED GLOBAL)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(shardprof_common STATIC ${sources})
target_include_directories(shardprof_common PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(shardprof_common SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}"
                           "${LIBZIP_INCLUDE_DIR}")
target_link_libraries(shardprof_common PUBLIC Threads::Threads ${CMAKE_DL_LIBS}
                      PRIVATE Boost::headers nlohmann_json::nlohmann_json "${LIBZIP_LIBRARY}")
compile_by_folder(shardprof_common)
# The worker for llama.cpp is a shared library, which must not bring libzip into the user's program.
set_target_properties(shardprof_common PROPERTIES POSITION_INDEPENDENT_CODE ON)
set_source_files_properties(array_file.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
