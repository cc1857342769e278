file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources "${CMAKE_CURRENT_SOURCE_DIR}/main.cpp")

add_library(shardprof_fleet STATIC ${sources})
target_link_libraries(shardprof_fleet PUBLIC shardprof_orchestrator
                      PRIVATE Boost::headers MPI::MPI_CXX nlohmann_json::nlohmann_json)

add_executable(shardprof-fleet main.cpp)
target_link_libraries(shardprof-fleet PRIVATE shardprof_fleet)
add_dependencies(shardprof shardprof-fleet)
