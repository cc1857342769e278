// Runs stages side by side, each in a worker that is started anew so that its memory is all its
// own.
#pragma once

#include "orchestrator/terminal/console.hpp"
#include "orchestrator/verify/stages.hpp"

namespace shardprof {

struct PipelineOptions {
  std::vector<std::string> libraries;
  int timed_microbatches = 0;
  double timeout_s = 0;  // for one load or pass
};

/// Throws, naming the stage, if one fails, dies or hangs.
PipelineRun run_pipeline(const LayerFolder& model, const Bundle& inputs,
                         const std::vector<PlacedStage>& stages, const PipelineOptions& options,
                         Console& console);

}  // namespace shardprof
