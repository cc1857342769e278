// Runs stages side by side, each in a worker that is started anew so that its memory is all its
// own.
#pragma once

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/report/console.hpp"
#include "orchestrator/verify/placement.hpp"

namespace shardprof {

struct PlacedStage {
  LayerRange layers;
  Place place;
};

struct PipelineOptions {
  std::vector<std::string> libraries;
  int timed_microbatches = 0;
  double timeout_s = 0;  // for one load or pass
};

struct PipelineRun {
  std::vector<msg::Streamed> stages;
  int checked_microbatches = 0;
  std::string difference;  // of the outputs from the unsplit chain's; empty if there is none
};

/// Throws, naming the stage, if one fails, dies or hangs.
PipelineRun run_pipeline(const LayerFolder& model, const Bundle& inputs,
                         const std::vector<PlacedStage>& stages, const PipelineOptions& options,
                         Console& console);

}  // namespace shardprof
