# What `make package` builds with.
name: shardprof-package
channels:
  - conda-forge
  - nodefaults
dependencies:
  - rattler-build
