# What `make gpu` builds with. The exporter and the tests' Python stay those of environment.yml.
name: shardprof-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler
  - libtorch>=2.10=cuda*
  - cuda-version=12.9
  # LibTorch's CMake files ask for these, though shardprof has no CUDA source.
  - cuda-nvcc
  - cuda-libraries-dev
  - cuda-nvtx-dev
  - libboost-devel=1.91
  - yaml=0.2
  - yaml-cpp=0.8
  - cli11=2
  - nlohmann_json=3
  - fmt
  - xxhash
  - libzip
  - zlib
  - openssl
  - openmpi=5
