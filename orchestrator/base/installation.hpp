// Where the other parts of shardprof are, relative to the running program.
#pragma once

#include <string>

#include "orchestrator/base/files.hpp"

namespace shardprof {

std::string version();
fs::path own_program();
/// These two are not there in a wheel, nor the second in a build without MPI; see
/// process/programs.hpp.
fs::path worker_program();
fs::path fleet_program();
fs::path llama_worker_library();
/// This is where `make llama-cpp` puts llama.cpp's programs, or where they were installed from
/// there.
fs::path own_llama_cpp_folder();
fs::path presets_folder();
/// The folder to put on Python's path for the exporter.
fs::path exporter_folder();
/// $SHARDPROF_PYTHON, else the Python that was installed with the program or that the build was
/// given, else "python3".
std::string python_program();

// What mpirun or srun tells a process in its environment, which takes no MPI library to read.

struct Launcher {
  bool is_mpirun = false;  // Open MPI's
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;   // among those on this host
  int local_ranks = 1;  // which only mpirun tells
};

Launcher find_launcher();

}  // namespace shardprof
