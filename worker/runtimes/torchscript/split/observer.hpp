// Runs a flat model and records what each of its operators takes and gives.
#pragma once

#include <torch/csrc/jit/runtime/interpreter.h>

#include "worker/runtimes/cuts/batch_sizes.hpp"
#include "worker/runtimes/torchscript/script/arguments.hpp"
#include "worker/runtimes/torchscript/script/flat_model.hpp"

namespace shardprof {

/// Running a model may change its state, so do not save one that has been observed.
class Observer {
 public:
  Observer(const FlatModel& model, const ModelInputs& inputs);

  Trace run(std::int64_t batch_size) const;
  /// Whether one more sample changes the outputs for the others.
  bool mixes_samples(std::int64_t batch_size) const;

 private:
  /// Gives None if the run fails.
  c10::IValue run(std::vector<c10::IValue> arguments, Trace& trace) const;

  jit::Module module_;
  const ModelInputs& inputs_;
  std::vector<Event> events_;  // with no operands yet
  jit::Code code_;
};

}  // namespace shardprof
