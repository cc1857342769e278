#!/usr/bin/env bash
# Usage: ccache.sh CCACHE CHECKOUT COMPILER FLAGS...
# Compiles through ccache, in such a way that all checkouts share the results.
set -euo pipefail
ccache=$1
export CCACHE_BASEDIR=$2 CCACHE_NOHASHDIR=1 CCACHE_COMPILERCHECK='%compiler% --version'
export CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_PCH_EXTSUM=1
shift 2

# A precompiled header holds its checkout's path, so ccache is given a hash of its text instead.
command=("$@")
for i in "${!command[@]}"; do
  if [[ ${command[i]} == *.gch && ${command[i - 1]} == -o ]]; then
    sum=${command[i]}.sum
    command[i]=-
    "${command[@]}" -E -P -dD | sha256sum > "$sum"
  fi
done
exec "$ccache" "$@"
