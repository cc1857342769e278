# The settings with which `make llama-cpp` configures llama.cpp. Its own defaults give it this CPU's
# kernels and shared libraries.
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
set(GGML_RPC ON CACHE BOOL "")
# The last would download the server's web page.
foreach(part LLAMA_BUILD_TESTS LLAMA_BUILD_EXAMPLES LLAMA_BUILD_APP GGML_CCACHE LLAMA_USE_PREBUILT_UI)
  set(${part} OFF CACHE BOOL "")
endforeach()
set(CMAKE_SUPPRESS_REGENERATION ON CACHE BOOL "")

# The programs are moved out of the build, and may be installed with a copy of the toolchain.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON CACHE BOOL "")
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/../../lib" CACHE STRING "")
# With the newer tags, LD_LIBRARY_PATH can name other kernels.
set(CMAKE_EXE_LINKER_FLAGS "-Wl,--enable-new-dtags" CACHE STRING "")
set(CMAKE_SHARED_LINKER_FLAGS "-Wl,--enable-new-dtags" CACHE STRING "")

# Tests time nothing, and most of the build's time goes into optimising code that computes nothing.
if(DEFINED ENV{LLAMA_CPP_FOR_TESTS})
  set(CMAKE_PROJECT_llama.cpp_INCLUDE "${CMAKE_CURRENT_LIST_DIR}/llama_cpp_for_tests.cmake"
      CACHE FILEPATH "")
endif()
