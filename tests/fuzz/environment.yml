# The compiler for `make fuzz`, kept apart so that other builds need not install it.
name: shardprof-fuzz
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22
  - compiler-rt=22
