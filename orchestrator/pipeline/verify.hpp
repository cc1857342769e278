// The pipeline's driver: runs a plan, and sets what it does beside what was predicted.
#pragma once

#include "orchestrator/pipeline/emit.hpp"
#include "orchestrator/pipeline/original.hpp"
#include "orchestrator/pipeline/training.hpp"
#include "orchestrator/plan/workloads/saved_plan.hpp"
#include "orchestrator/profile/host.hpp"

namespace shardprof {

struct VerifyRequest {
  PlanRequest plan;
  // At most one of these takes the place of the search.
  std::vector<LayerRange> partition;
  std::optional<EmittedStages> emitted;
  std::optional<SavedPlan> saved;
  /// These run in turns with the plan. An empty one stands for the even split.
  std::vector<std::vector<LayerRange>> against;
  std::optional<fs::path> model;
  std::string inputs_file;
  std::vector<std::string> libraries;
  std::vector<std::string> devices;  // by stage
  std::optional<Cpus> cpus;
  std::optional<int> microbatches;  // to time, except in training
  std::optional<int> steps;
  std::optional<std::string> text;  // every user's prompt
  bool oversubscribe = false;
  bool checks_original = true;
  double timeout_s = default_timeout_s;
};

struct Verdict {
  std::unique_ptr<Pipeline> pipeline;
  std::vector<Place> places;
  Figures predicted;
  Figures measured;
  Figures
      after_drift;  // Unless it is null, this predicts for the machine as it was during the run.
  std::vector<Verdict> baselines;  // Their outputs are not checked.
  bool is_emitted = false;         // The last baseline is then the same stages, layer by layer.
  bool is_runtimes_own = false;    // This baseline is what the runtime would do by itself.
  int timed = 0;                   // So many of the workload's units were timed.
  std::string difference;  // of the outputs from the unsplit chain's; empty if there is none
  // In generation:
  msg::Tokens prompts;
  msg::Tokens tokens;
  std::optional<std::string> answer;  // the first user's, where the prompt was a text
  std::optional<GradientCheck> gradients;
  std::optional<OriginalCheck> original;  // only for a model that was exported

  bool matches() const { return difference.empty() && (!original || original->difference.empty()); }
};

/// For `plan --emit`. `model` is as in a `VerifyRequest`.
void emit_plan(const fs::path& folder, const std::optional<fs::path>& model,
               const Pipeline& pipeline, Console& console);

/// Returns the plan that `verify` would run, with its stages.
std::unique_ptr<Pipeline> plan_to_verify(const VerifyRequest& request, Console& console);

/// On this machine, and under llama.cpp on its servers too.
Verdict verify_here(const VerifyRequest& request, Console& console);
/// Under LibTorch.
Verdict verify(const VerifyRequest& request, const NewTransport& new_transport, Console& console);

}  // namespace shardprof
