// A model as a line of steps and the module calls that span them: all that choosing cuts needs.
//
// A step is an operation that runs where it stands. Position p lies just before step p, so a cut
// at p puts that step first in the later layer.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace shardprof {

/// One call of a module. It spans the steps [begin, end).
struct Call {
  std::string module;      // dotted path, as in Python's named_modules()
  std::size_t parent = 0;  // index of the call that makes this one
  std::size_t begin = 0;
  std::size_t end = 0;
  /// In a branch or loop that depends on the input. That is one step, so the span is empty.
  bool guarded = false;
};

/// The steps from `first` to `last` must stay in one layer.
struct Barrier {
  std::size_t first = 0;
  std::size_t last = 0;
  std::string reason;
};

struct Outline {
  std::string class_name;            // of the model
  std::vector<std::string> modules;  // every submodule, called or not
  /// In the order in which they start. The first is the model's own, with an empty path.
  std::vector<Call> calls;
  std::vector<Barrier> barriers;
  std::size_t steps = 0;
};

}  // namespace shardprof
