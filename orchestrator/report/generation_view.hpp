// The terminal's tables of results of generation.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// Prefill and decode by layer.
std::string generation_layers_table(const Results& results, const Style& style);
/// The whole model's time by prompt and by context, and its memory by context.
std::string generation_curves_tables(const Results& results, const Style& style);

/// Of all the layers in one process on the profiled device, with so many users.
double model_bytes(const Results& results, int users, int context);
/// Of the profiled machine or GPU, if the results record it.
std::optional<double> host_bytes(const Results& results);

/// For results that have flash attention both ways: the speed with each. Empty until they are
/// whole.
std::string attention_note(const Results& results);

}  // namespace shardprof
