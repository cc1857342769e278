// What mpirun or srun tells a process in its environment, which takes no MPI library to read.
#pragma once

namespace shardprof {

struct Launcher {
  bool is_mpirun = false;  // Open MPI's
  int ranks = 1;
  int local_rank = 0;   // among those on this host
  int local_ranks = 1;  // which only mpirun tells
};

Launcher find_launcher();

}  // namespace shardprof
