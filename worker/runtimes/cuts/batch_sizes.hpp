// Finds out which batch sizes a model takes, by running it.
//
// Tracing records a size that Python turned into a number as a constant. At another batch size the
// model then fails, or worse, runs and gives nonsense. A fixed size is found only if an operator's
// arguments show it, or if it is a common one. A model that only reads its first sample, or only
// reduces over the batch, is taken to mean that.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

// What one run of a model showed of each operator, in terms that need no LibTorch.

/// An argument or a result.
struct Operand {
  std::vector<TensorInfo> tensors;    // the one that it is, or those that it holds
  std::vector<std::int64_t> numbers;  // likewise, integers
};

struct Event {
  std::size_t node = 0;  // among the flat graph's top-level nodes
  std::string op;        // as in `Step`
  std::string place;     // for messages: "module a.b" or "forward"
  std::vector<Operand> arguments;
  std::vector<Operand> results;
};

/// Branches and loops are single events, so all traces of a model have the same ones until they
/// end.
struct Trace {
  std::int64_t batch_size = 0;
  std::vector<Event> events;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::string failure;  // why the last event has no results; empty if the run finished

  bool finished() const { return failure.empty(); }
};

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
