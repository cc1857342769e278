// The raw samples of a trial, from which the rows' factors were worked out.
#pragma once

#include "orchestrator/results/row.hpp"

namespace shardprof {

/// Has a list for each round, with the seconds of each stage's pass.
using StageSamples = std::vector<std::vector<double>>;

/// The model, cut into equal stages, under one workload. Each round runs it in up to three ways.
struct TrialSamples {
  int stages = 1;
  // These two are set only in generation.
  std::string phase;
  std::int64_t batch = 0;

  std::vector<double> layers_s;  // Each is a sum over the layers, which have a process each.
  StageSamples in_turn_s;
  StageSamples at_once_s;

  static constexpr auto fields() {
    return std::tuple{
        field::required("stages", &TrialSamples::stages).within(1, limits::hosts),
        field::optional("phase", &TrialSamples::phase).one_of("prefill decode"),
        field::optional("batch", &TrialSamples::batch).within(1, limits::users),
        field::optional("layers", &TrialSamples::layers_s),
        field::required("in_turn", &TrialSamples::in_turn_s),
        field::optional("at_once", &TrialSamples::at_once_s),
    };
  }
};

}  // namespace shardprof
