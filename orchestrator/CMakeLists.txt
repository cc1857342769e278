find_package(CLI11 2.4 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
find_package(yaml-cpp 0.8 CONFIG REQUIRED)
find_path(LIBYAML_INCLUDE_DIR yaml.h REQUIRED)
find_library(LIBYAML_LIBRARY yaml REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(cli/main|cli/fleet_main|fleet/world)\\.cpp$")

# A program takes only the folders that it uses from it, so shardprof has nothing of fleet/.
add_library(shardprof_orchestrator STATIC ${sources})
target_link_libraries(
  shardprof_orchestrator
  PUBLIC shardprof_common fmt::fmt
  PRIVATE Boost::process CLI11::CLI11 nlohmann_json::nlohmann_json OpenSSL::Crypto
          yaml-cpp::yaml-cpp "${LIBYAML_LIBRARY}" ZLIB::ZLIB)
target_include_directories(shardprof_orchestrator SYSTEM PRIVATE "${LIBYAML_INCLUDE_DIR}")
set_property(SOURCE base/installation.cpp APPEND PROPERTY COMPILE_DEFINITIONS
             SHARDPROF_VERSION="${PROJECT_VERSION}" SHARDPROF_PYTHON="${SHARDPROF_PYTHON}"
             SHARDPROF_ENVIRONMENT="${SHARDPROF_ENVIRONMENT}")
target_precompile_headers(shardprof_orchestrator PRIVATE <algorithm> <chrono> <filesystem>
                          <functional> <map> <set> <variant> <fmt/format.h> <nlohmann/json.hpp>)
compile_by_folder(shardprof_orchestrator)

# Adds the program shardprof-fleet<suffix>, on the MPI that the target `mpi` stands for.
function(add_fleet_program suffix mpi)
  set(folder "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  add_executable(shardprof-fleet${suffix} "${folder}/cli/fleet_main.cpp" "${folder}/fleet/world.cpp")
  target_link_libraries(shardprof-fleet${suffix} PRIVATE shardprof_orchestrator ${mpi})
  add_dependencies(shardprof shardprof-fleet${suffix})
endfunction()

add_executable(shardprof cli/main.cpp)
target_link_libraries(shardprof PRIVATE shardprof_orchestrator)
# Under this name, which PipeEdge's runtime looks for, the program is `shardprof plan`.
file(MAKE_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
file(CREATE_LINK shardprof "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/sched-pipeline" SYMBOLIC)

# The program finds its presets and exporter at ../share/shardprof, as it would when installed.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/shardprof")
foreach(folder configs python)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}"
       "${PROJECT_BINARY_DIR}/share/shardprof/${folder}" SYMBOLIC)
endforeach()
