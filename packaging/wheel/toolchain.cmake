# Comes before project(), and sets the variables wheel_* that prepare.py names.
execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/prepare.py"
                        "${CMAKE_BINARY_DIR}/prepared.cmake" COMMAND_ERROR_IS_FATAL ANY)
include("${CMAKE_BINARY_DIR}/prepared.cmake")
set(CMAKE_CXX_COMPILER "${wheel_toolchain}/bin/g++")
set(CMAKE_STRIP "${wheel_toolchain}/bin/strip")
set(CMAKE_AR "${wheel_toolchain}/bin/ar")
set(CMAKE_RANLIB "${wheel_toolchain}/bin/ranlib")
set(CMAKE_PREFIX_PATH "${wheel_toolchain}")
