// Generation: the users' prompts go through the stages, and then their tokens go round in groups.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"
#include "orchestrator/plan/workloads/token_search.hpp"

namespace shardprof {

/// Gives both the rate that can be kept up, and the rate while no prompt is in the way.
std::string describe_throughput(const TokenCost& cost, const Generation& generation);

class GenerationPipeline : public Pipeline {
 public:
  /// The profile stands in for what the request leaves open.
  GenerationPipeline(const PlanRequest& asked, Scenario hosts);
  std::unique_ptr<Pipeline> copy() const override;
  std::map<Capability, std::string> obstacles() const override;

  void search() override;
  void adopt(const Stages& stages) override;
  void restore(const yaml::Node& saved) override;

  double objective_s(const Stages& stages) const override;
  std::string objective_name() const override { return "time per token"; }
  double samples_per_s() const override {
    return scenario.replicas * token_times(generation_).tokens_per_s;
  }
  Merit merit() const override;
  EvenSplit even_split() const override;
  void check() const override;
  Load load() const override { return load_on(plan.stages); }
  std::string description() const override;
  std::string tables(const Style& style) const override;
  Json stage_values(std::size_t stage, const StageCost& cost) const override;
  SummaryLines speed() const override;
  SummaryLines room() const override;
  SummaryLines gain() const override;
  Json intervals(const Problem& problem) const override;
  ConsumerPlan for_consumer(const std::string& format) const override;
  std::vector<std::string> warnings() const override;
  Json emitted_values() const override;

  std::vector<Metric> metrics() const override;
  std::vector<Metric> stage_metrics(const Figures& predicted_stage) const override;
  bool takes_turns() const override { return generation_.users == 1 && !request.traffic.any(); }
  void take_prompt(const std::vector<std::int64_t>& ids) override;
  msg::Tokens prompts(const Manifest& model) const override;
  Figures predict(const Problem& as_run, Period period) const override;
  RunUnit unit(const Figures& predicted) const override;
  msg::Stream stream(const Problem& as_run, const RunRound& round) const override;
  Figures measure(const Streams& rounds) const override;
  SummaryLine outcome(int timed, const Figures& measured, const Json& checked,
                      const std::string& match) const override;
  std::string describe_mismatch() const override;

 protected:
  // A runtime whose stages do not work side by side has its own costs for the plan's stages.
  /// Returns their costs for a token of the largest group, with all the memory that they need.
  virtual PipelineCost token_stages(const Generation& generation) const;
  virtual PipelineCost prompt_stages() const;
  virtual TokenCost token_times(const Generation& generation) const;
  virtual double loaded_token_s() const;
  /// It has no times unless they are wanted.
  virtual Server server_on(const Stages& stages, bool wants_times) const;
  /// Returns the context up to which the profile should have measured the passes.
  virtual int needed_context() const { return generation_.context; }

  const Generation& generation() const { return generation_; }
  void set_generation(const Generation& generation) { generation_ = generation; }
  void complete(int groups);
  EvenSplit even_split_with(const Stages& stages, const PipelineCost& cost, double tpot_s,
                            bool is_within_limits) const;
  void add_token_figures(Figures& figures, double ttft_s, double tpot_s, int replicas = 1) const;

 private:
  Grouped search_or_explain();
  Grouped settle_ties(Grouped found, bool keeps_hosts) const;
  Grouped on_every_host(Grouped best);
  bool is_for_load() const;
  bool is_ranked_by_load() const;
  Grouped as_server_runs_it(Grouped found) const;
  int usual_load() const;
  Load load_on(const Stages& stages) const;
  std::optional<double> asked_rate() const;
  double capacity_of(const Stages& stages, const PipelineCost& cost) const;
  SummaryLines users_speed() const;
  SummaryLine source_of_times() const;
  std::optional<int> longest_context() const;
  std::string contexts_table(const Style& style) const;
  std::string describe_capacity() const;
  Stages even_stages() const;

  std::shared_ptr<const RequestList> listed_;  // It is null unless a file lists the requests.
  std::optional<Calibration> calibration_;
  Limits tail_limits_;     // With arriving requests, the limits are on their percentiles.
  Generation generation_;  // Its users are those of one replica.
  Objective objective_;
  int groups_ = 1;
  std::vector<std::int64_t> prompt_;  // It is empty unless the user has given a text.
};

}  // namespace shardprof
