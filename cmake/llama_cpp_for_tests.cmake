# llama.cpp's project includes this. It leaves only ggml fully optimised.
function(optimise_less)
  target_compile_options(llama PRIVATE -O1)
  foreach(target llama-common mtmd cpp-httplib server-context llama-server-impl llama-bench-impl)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
endfunction()
cmake_language(DEFER CALL optimise_less)
