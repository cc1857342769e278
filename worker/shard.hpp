#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "common/messages.hpp"

namespace shardprof {

/// Consecutive layers of a model: all that the measuring code knows of their format.
class Shard {
 public:
  virtual ~Shard() = default;

  /// Takes what the layer before returned.
  virtual c10::IValue forward(c10::IValue input) = 0;
  /// Weights that several of the layers hold count once.
  virtual std::uint64_t weights_bytes() const = 0;
  virtual void move_to(c10::Device device) = 0;
  /// Whether a pass can do more than return a value, such as print or store an attribute.
  virtual bool has_side_effects() const = 0;

  // For explaining a layer. A format that cannot do these is still measured.
  /// All that it holds at the moment.
  virtual std::vector<at::Tensor> tensors() const { return {}; }
  /// Those that training would change.
  virtual std::vector<at::Tensor> parameters() const { return {}; }
  /// From now on a pass tells the profiler which module it is in; see inspect/module_marks.hpp. It
  /// must come before `move_to`.
  virtual void mark_modules() {}
};

/// Constructs the shard on the CPU.
std::unique_ptr<Shard> load_shard(const std::vector<msg::LayerFile>& files);

}  // namespace shardprof
