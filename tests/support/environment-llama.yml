# The oldest of conda-forge's builds of llama.cpp that has --fit. The tests measure it too.
name: shardprof-oldest-llama-cpp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llama.cpp=7423=cpu*
