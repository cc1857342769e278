// The pipeline's driver: runs a plan, and sets what it does beside what was predicted.
#pragma once

#include "orchestrator/pipeline/transport.hpp"
#include "orchestrator/profile/host.hpp"

namespace shardprof {

struct VerifyRequest {
  PlanRequest plan;
  std::vector<LayerRange> partition;  // in place of the best plan
  std::optional<fs::path> model;
  std::string inputs_file;
  std::vector<std::string> libraries;
  std::vector<std::string> devices;  // by stage
  std::optional<Cpus> cpus;
  std::optional<int> microbatches;
  bool oversubscribe = false;
  double timeout_s = default_timeout_s;
};

struct Verdict {
  Scenario scenario;
  Stages stages;
  std::vector<Place> places;
  Figures predicted;
  Figures measured;
  int timed_microbatches = 0;
  std::string difference;  // of the outputs from the unsplit chain's; empty if there is none
};

Verdict verify(const VerifyRequest& request, Transport& transport, Console& console);

}  // namespace shardprof
