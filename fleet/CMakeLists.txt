file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(main|world)\\.cpp$")

add_library(shardprof_fleet STATIC ${sources})
target_link_libraries(shardprof_fleet PUBLIC shardprof_orchestrator
                      PRIVATE Boost::headers nlohmann_json::nlohmann_json)

# Adds the program shardprof-fleet<suffix>, on the MPI that the target `mpi` stands for.
function(add_fleet_program suffix mpi)
  set(folder "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  add_executable(shardprof-fleet${suffix} "${folder}/main.cpp" "${folder}/net/world.cpp")
  target_link_libraries(shardprof-fleet${suffix} PRIVATE shardprof_fleet ${mpi})
  add_dependencies(shardprof shardprof-fleet${suffix})
endfunction()
