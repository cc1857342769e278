# What the wheel is built with. prepare.py installs it, and needs no conda for that.
name: shardprof-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=15
  - binutils
  - patchelf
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
