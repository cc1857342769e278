# The target `tidy`: one clang-tidy run per source, repeated when it or any of our headers changes.
find_program(CLANG_TIDY clang-tidy REQUIRED)

set(sources "")
set(headers "")
foreach(folder common orchestrator fleet worker tests)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${folder}/*.cpp")
  list(APPEND sources ${found})
  file(GLOB_RECURSE found CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${folder}/*.hpp")
  list(APPEND headers ${found})
endforeach()

# clang-tidy must read the standard library of the compiler that builds the project.
list(TRANSFORM CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES PREPEND "--extra-arg=-isystem"
     OUTPUT_VARIABLE includes)
list(FILTER includes EXCLUDE REGEX "/[0-9.]+/include(-fixed)?$")
# LibTorch's macros use __COUNTER__.
set(allowed "--extra-arg=-Wno-c2y-extensions")

set(stamps "")
foreach(source ${sources})
  file(RELATIVE_PATH name "${PROJECT_SOURCE_DIR}" "${source}")
  string(MAKE_C_IDENTIFIER "${name}" stamp)
  add_custom_command(
    OUTPUT "${stamp}.tidy"
    COMMAND "${CLANG_TIDY}" --quiet -p "${PROJECT_BINARY_DIR}" ${includes} ${allowed} "${source}"
    COMMAND "${CMAKE_COMMAND}" -E touch "${stamp}.tidy"
    DEPENDS "${source}" ${headers} "${PROJECT_SOURCE_DIR}/.clang-tidy"
    COMMENT "clang-tidy ${name}"
    VERBATIM)
  list(APPEND stamps "${stamp}.tidy")
endforeach()
add_custom_target(tidy DEPENDS ${stamps})
