# The conda package, for the CPU. `make package` builds it.
package:
  name: shardprof
  version: 0.1.0

source:
  path: ..

build:
  script:
    - cmake -G Ninja -S . -B build ${CMAKE_ARGS} -DCMAKE_INSTALL_PREFIX="$PREFIX" -DCMAKE_REQUIRE_FIND_PACKAGE_MPI=ON
    - cmake --build build -j "$CPU_COUNT"
    - cmake --install build

requirements:
  build:
    - ${{ compiler('cxx') }}
    - cmake >=3.25
    - ninja
  host:
    - libtorch 2.13.* cpu*
    - libboost-devel 1.91.*
    - yaml 0.2.*
    - yaml-cpp 0.8.*
    - cli11 2.*
    - nlohmann_json 3.*
    - fmt
    - xxhash
    - libzip
    - zlib
    - openssl
    - openmpi 5.*
  run:
    # The exporter's; the libraries above add themselves.
    - python >=3.12
    - pytorch 2.13.*
    - torchvision
    - timm
    - transformers 5.*
    - peft
    - pyyaml

tests:
  - package_contents:
      bin: [shardprof, shardprof-worker, libshardprof-worker.so, libshardprof-llama.so, shardprof-fleet, sched-pipeline]
      files:
        - share/man/man1/shardprof.1
        - share/bash-completion/completions/shardprof
        - share/zsh/site-functions/_shardprof
  - script:
      - export XDG_CACHE_HOME="$PWD/cache"
      - shardprof doctor
      - shardprof profile -m facebook/deit-tiny-distilled-patch16-224 --random-weights -b 1 -i 3 -o results.yml
      - shardprof plan results.yml --stages 2

about:
  summary: Profiles a neural network layer by layer, for splitting it across devices
