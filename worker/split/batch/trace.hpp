// What one run of a model showed of each operator, in terms that need no LibTorch.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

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

}  // namespace shardprof
