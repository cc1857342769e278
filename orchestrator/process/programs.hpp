// How to start the programs that link a library of the user's. A build from source has one of each,
// which finds its libraries itself. A wheel has a worker for each minor version of PyTorch and a
// fleet program for each kind of MPI.
#pragma once

#include "orchestrator/process/child.hpp"

namespace shardprof {

/// In a wheel, for the PyTorch in $SHARDPROF_TORCH. Throws, saying what to install, if there is
/// none.
Launch worker_launch(std::vector<std::string> arguments = {});

/// Throws, saying what to install, if none can run here.
Launch fleet_launch(std::vector<std::string> arguments = {});

/// It has all of that worker's code.
std::string worker_library();

/// Runs one of the exporter's modules.
Launch python_launch(const std::string& module, std::vector<std::string> arguments);
/// Python, as a worker for the model that has that eager layer.
Launch python_worker_launch(std::vector<std::string> arguments, bool is_trusted);

}  // namespace shardprof
