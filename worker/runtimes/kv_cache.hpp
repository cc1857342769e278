// The keys and values that a decoder's layers keep of each user's conversation.
#pragma once

#include <ATen/core/ivalue.h>

#include "common/messages.hpp"

namespace shardprof {

/// Layers get its tensors as arguments, and write to them. It never moves on by itself: whoever
/// runs a pass says first whose tokens those are, and where they stand.
class KvCache {
 public:
  explicit KvCache(const std::vector<msg::LayerFile>& files);

  /// Sets aside memory for any one of these, and arranges it for the first.
  void reserve(const std::vector<Workload>& workloads, c10::Device device);
  /// From now on the same memory holds `batch` users with room for `context` tokens each.
  void arrange(const Workload& workload);
  /// The next passes are of the users from this one on, counted from 0, and of tokens from that
  /// position on.
  void seek(std::int64_t user, std::int64_t position);
  /// Copies what it holds as it is arranged over all the rest of its memory.
  void repeat();

  /// As they are arranged.
  std::vector<at::Tensor> tensors() const;
  std::uint64_t bytes() const;
  /// What that layer of the shard takes after an input of so many users: the position, and tensors.
  std::vector<c10::IValue> arguments(std::size_t layer, std::int64_t batch) const;

 private:
  struct Part {
    TensorSpec spec;
    std::int64_t window = 0;
    at::Tensor memory;
    at::Tensor arranged;

    Shape sizes_for(const Workload& workload) const;
  };

  std::vector<std::vector<Part>> layers_;
  std::int64_t user_ = 0;
  at::Tensor position_;  // on the CPU, so that reading it waits for no device
};

}  // namespace shardprof
