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
  std::optional<double> limit_bytes;
  double cache_bytes = 0;  // Only generation has one.
};

struct DrawnTokens {
  Generation generation;
  TokenCost cost;
  std::optional<std::int64_t> max_context;
  bool lacks_servers_times = false;  // It is for a server, but has the times of PyTorch.
  /// With arriving requests, these are by their rate, and the plan is for one of those.
  std::map<double, Latencies> curve;
  double rate = 0;
  double most_rate = 0;
};

struct DrawnStep {
  Step step;
  double step_s = 0;
  std::vector<TrainingStage> stages;  // with their times, and whether they recompute
};

/// What a command knows of a plan beside its JSON. Each text may be empty.
struct PlanNotes {
  std::string command;         // It is ready to paste.
  std::string purpose;         // This says what the command is for.
  std::string verify_command;  // It is shown if nothing else can be pasted.
  std::string limit;           // It takes the place of what the stages show.
  std::string choice;          // These two are as a terminal would show them.
  std::string verification;
  std::vector<std::string> advice;  // It is what a user of the command must know.
};

struct DrawnPlan {
  std::vector<DrawnStage> stages;
  std::optional<Gain> gain;
  std::optional<DrawnTokens> tokens;
  std::optional<DrawnStep> step;
  int degree = 1;
  int replicas = 1;  // The users are those of them all.
  /// Under llama.cpp, these are the times of its own choice, if they are known.
  std::optional<TokenCost> default_cost;
  std::string flags;
  std::vector<std::pair<std::string, std::string>> rpc_servers;  // Each is a host and its command.
  PlanNotes notes;

  bool has_arrivals() const { return tokens && !tokens->curve.empty(); }
};

/// From the output of `plan --format json`. Throws `BadValue` unless it covers these results'
/// layers.
DrawnPlan parse_plan(const std::string& text, const Results& results);

}  // namespace shardprof::html
