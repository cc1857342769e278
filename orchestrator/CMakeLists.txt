find_package(CLI11 2.4 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(yaml-cpp 0.8 CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources "${CMAKE_CURRENT_SOURCE_DIR}/main.cpp")

add_library(shardprof_orchestrator STATIC ${sources})
target_link_libraries(
  shardprof_orchestrator
  PUBLIC shardprof_common fmt::fmt
  PRIVATE Boost::process CLI11::CLI11 nlohmann_json::nlohmann_json OpenSSL::Crypto
          Threads::Threads yaml-cpp::yaml-cpp ZLIB::ZLIB)
set_property(SOURCE system/installation.cpp APPEND PROPERTY COMPILE_DEFINITIONS
             SHARDPROF_VERSION="${PROJECT_VERSION}" SHARDPROF_PYTHON="${SHARDPROF_PYTHON}")

add_executable(shardprof main.cpp)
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
