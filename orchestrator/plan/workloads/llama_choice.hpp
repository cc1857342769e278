// Chooses a plan for llama.cpp. The search proposes, llama.cpp's dry runs correct its memory, and
// the result must beat what llama.cpp would do by itself.
#pragma once

#include "orchestrator/plan/workloads/llama/dry_run.hpp"
#include "orchestrator/plan/workloads/llama/search.hpp"
#include "orchestrator/plan/workloads/serving.hpp"

namespace shardprof {

/// A placement, with what is known of its memory.
struct LlamaPlan {
  llama::Placement placement;
  llama::Corrections
      corrections;       // They make the estimate for this placement the dry run's figure.
  std::string obstacle;  // This says why it has had no dry run, and is empty if it has.
};

struct LlamaBaseline {
  std::optional<LlamaPlan> plan;  // It is empty if the profiles' rows cannot describe it.
  std::string flags;              // Only then are these llama.cpp's own words.
  bool is_imitated = false;
};

class LlamaChooser {
 public:
  LlamaChooser(const Scenario& scenario, const std::vector<llama::Reach>& reaches,
               const PlanRequest& request, const Generation& asked);

  /// It also settles the context and the users, where the request leaves them open. If no plan is
  /// allowed it throws, and says what would be.
  LlamaPlan search(Generation& generation);
  /// Chooses all but the stages, which need not fit.
  LlamaPlan complete(const Stages& stages, const Generation& generation);
  LlamaPlan read(const Stages& stages, const std::string& flags, const Generation& generation);
  LlamaBaseline baseline(const Generation& generation);
  /// Whether the baseline is allowed, and the plan would gain too little over it to tell.
  bool is_as_good(const LlamaBaseline& baseline, const LlamaPlan& plan,
                  const Generation& generation) const;
  /// Returns the same as `complete` by the estimates alone.
  LlamaPlan estimate(const Stages& stages, const LlamaPlan& like,
                     const Generation& generation) const;

  /// Returns the longest context with which any placement fits, by the estimates. It may be 0.
  int longest_context(const Generation& generation) const;

  const llama::Cluster& cluster() const { return *cluster_; }
  int server_threads(std::size_t host) const { return server_threads_[host]; }
  llama::RelayTimes prompt_times(const llama::Placement& placement, const Generation& generation,
                                 Period period = {}) const;
  llama::RelayTimes token_times(const llama::Placement& placement, const Generation& generation,
                                Period period = {}) const;
  TokenCost cost_of(const llama::Placement& placement, const Generation& generation) const;
  llama::Memories memories_of(const LlamaPlan& plan, const Generation& generation) const;
  llama::Judged judge(const LlamaPlan& plan, const Generation& generation) const;

 private:
  struct Found {
    llama::Judged judged;
    Generation searched;
    Generation extended;
  };

  std::vector<bool> attentions() const;
  llama::RunSettings default_settings(bool flash_attention) const;
  std::vector<llama::RunSettings> settings_for(bool flash_attention,
                                               const Generation& generation) const;
  llama::Question question_for(const Generation& generation, const llama::Corrections& corrections,
                               const Limits& limits) const;
  bool has_plan(const Generation& generation, const Limits& limits) const;
  int most_users(const Generation& generation) const;
  double mean_answer_s(const llama::Placement& placement, const Generation& generation) const;
  double compared_s(const llama::Judged& judged, const Generation& generation) const;
  llama::Judged best_for(const llama::Question& question) const;
  Generation settled(Generation asked) const;
  Generation extended(const llama::Placement& placement, const Generation& generation) const;
  Found find_and_correct(const Generation& asked, const Stages& stages);
  LlamaPlan tried(const llama::Placement& placement, const Generation& generation);
  [[noreturn]] void explain_failure(const Found& nearest) const;

  std::shared_ptr<llama::Cluster> cluster_;
  PlanRequest request_;
  std::vector<int> server_threads_;
  llama::DryRuns dry_runs_;
  llama::Corrections corrections_;
};

}  // namespace shardprof
