// The pipeline's driver: runs a plan, and sets what it does beside what was predicted.
#pragma once

#include "orchestrator/pipeline/emit.hpp"
#include "orchestrator/pipeline/original.hpp"
#include "orchestrator/pipeline/training.hpp"
#include "orchestrator/profile/host.hpp"

namespace shardprof {

struct VerifyRequest {
  PlanRequest plan;
  std::vector<LayerRange> partition;             // in place of the best plan
  std::vector<std::vector<LayerRange>> against;  // to run in turns with it; empty: the even split
  std::optional<EmittedStages> emitted;          // in place of the best plan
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
  Scenario scenario;
  Stages stages;
  std::vector<Place> places;
  Figures predicted;
  Figures measured;
  std::optional<Figures> after_drift;  // the prediction for the machine as it was during the run
  std::vector<Verdict> rivals;         // whose outputs are not checked
  bool is_emitted = false;             // then the last rival is the same stages, layer by layer
  int timed_microbatches = 0;          // or runs of the conversations, or steps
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
               const Scenario& scenario, const Stages& stages, Console& console);

/// On this machine, and under llama.cpp on its servers too.
Verdict verify_here(const VerifyRequest& asked, Console& console);
/// Under LibTorch.
Verdict verify(const VerifyRequest& asked, const NewTransport& new_transport, Console& console);

}  // namespace shardprof
