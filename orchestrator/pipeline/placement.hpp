// Gives each stage cores and a device of its own.
#pragma once

#include <map>

#include "orchestrator/base/machine.hpp"

namespace shardprof {

struct Place {
  std::string device;  // "cpu" or "cuda:1"; just "cuda" while any will do
  int threads = 1;
  Cpus cpus;
  std::string host;  // the plan's name for it until it is placed; then only in a fleet
};

struct Hardware {
  std::vector<Cpus> cores;
  std::optional<double> cpu_quota;
  std::map<std::string, int> accelerators;  // how many of each kind
};

struct Placement {
  std::vector<Place> places;
  /// Why stages have to share, and how to avoid it; empty if they need not.
  std::string shortage;
  bool shares_cores = false;  // though each thread has a CPU
};

/// Completes each stage's place. Stages that take turns, as a lone user's do, may share cores.
/// Under tensor parallelism, each stage has so many `ranks` places in a row.
Placement place_stages(std::vector<Place> wanted, const Hardware& hardware, bool take_turns = false,
                       int ranks = 1);

}  // namespace shardprof
