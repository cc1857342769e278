// Finds out which batch sizes a model takes, by running it.
//
// Tracing records a size that Python turned into a number as a constant. At another batch size the
// model then fails, or worse, runs and gives nonsense.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/split/batch/trace.hpp"

namespace shardprof {

struct Experiments {
  std::function<Trace(std::int64_t batch_size)> run;
  /// Whether one more sample changes the outputs for the others.
  std::function<bool(std::int64_t batch_size)> mixes_samples;
};

struct BatchSizes {
  /// Two at which the model works, or the only one. Empty if it rejects the inputs at any.
  std::vector<std::int64_t> usable;
  Trace trace;  // at one of those, or else of the failure
  std::string warning;
};

/// `hint` is a size that is likely to work, or 0.
BatchSizes find_batch_sizes(const Experiments& model, std::int64_t hint);

/// Where a `view(-1, n)` gives the output several rows for each sample, as it does when the samples
/// are too large; empty if none does.
std::string explain_extra_rows(const Trace& trace);

/// For a trace that failed: the module, what it expected and what it was given.
std::string explain_failure(const Trace& trace);

}  // namespace shardprof
