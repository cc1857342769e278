// A plan as the HTML report needs it.
#pragma once

#include "orchestrator/plan/workloads/generation.hpp"

namespace shardprof::html {

struct DrawnStage {
  std::string host;
  LayerRange layers;
  double compute_s = 0;  // for a stand-in, a share of the slowest stage's
  double transfer_s = 0;
  double memory_bytes = 0;
  // Only in generation:
  double cache_bytes = 0;
  std::optional<double> limit_bytes;
};

struct DrawnTokens {
  Generation generation;
  TokenCost cost;
  std::optional<std::int64_t> max_context;
  int replicas = 1;  // The users are those of them all.
  std::string times_of;
  /// With arriving requests, these are by their rate, and the plan is for one of those.
  std::map<double, Latencies> curve;
  double rate = 0;
};

struct DrawnStep {
  Step step;
  double step_s = 0;
  std::vector<TrainingStage> stages;  // with their times, and whether they recompute
};

struct DrawnPlan {
  std::vector<DrawnStage> stages;
  std::optional<Gain> gain;
  std::optional<DrawnTokens> tokens;
  std::optional<DrawnStep> step;
  int degree = 1;
};

/// From the output of `plan --format json`. Throws `BadValue` unless it covers these results'
/// layers.
DrawnPlan parse_plan(const std::string& text, const Results& results);

}  // namespace shardprof::html
