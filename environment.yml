# The whole toolchain. `make` creates it in .toolchain/ and updates it when this file changes.
name: shardprof
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build
  - cxx-compiler
  - cmake>=3.25
  - ninja
  - ccache
  # Libraries
  - libtorch=2.13.0=cpu*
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
  # Exporter
  - python=3.12
  - pytorch=2.13.0=cpu*
  - torchvision=0.28
  - timm
  - transformers=5
  - peft
  - diffusers
  - pyyaml
  # Tests and linters
  - gtest
  - gmock
  - pytest
  - pytest-xdist
  - accelerate
  - pandas
  - gguf
  - clang-tools=22
  - clang-22
  - ruff
  - mypy
  - types-pyyaml
  - pip
  - pip:
      - torchgpipe
      - bitsandbytes
      - sentencepiece  # for llama.cpp's converter, in the benchmarks
