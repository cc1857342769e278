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
};

/// Constructs the shard on the CPU.
std::unique_ptr<Shard> load_script_shard(const std::vector<msg::LayerFile>& files);

}  // namespace shardprof
