// A plan as JSON, which `verify --plan` runs again. docs/formats.md describes its keys.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

std::string plan_json(const Pipeline& pipeline);

/// For the JSON of a stand-in, this puts null for every time and rate that would be taken for the
/// model's.
Json without_speeds(Json json);

class SavedPlan {
 public:
  /// Throws `Error` unless the file is the output of `plan --format json`.
  explicit SavedPlan(std::string path);

  /// Fills in what the request leaves open. Results files that it names take the place of the
  /// plan's.
  void complete(PlanRequest& request) const;
  /// Each has its layers and its host's name, but no type.
  const Stages& stages() const { return stages_; }
  int hosts() const;
  /// Throws if the scenario is not of the model and batch size that were planned for.
  void check(const Scenario& scenario) const;
  /// Gives a pipeline that has adopted the stages the plan's other choices.
  void restore(Pipeline& pipeline) const;

 private:
  void complete_hosts(PlanRequest& request) const;
  void complete_workload(PlanRequest& request) const;

  std::string path_;
  yaml::Node root_;
  Stages stages_;
};

}  // namespace shardprof
