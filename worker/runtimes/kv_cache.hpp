// The keys, values and state that a decoder's layers keep of each user's conversation.
#pragma once

#include <ATen/core/ivalue.h>

#include "common/messages.hpp"

namespace shardprof {

/// It never moves on by itself: whoever runs a pass says first whose tokens those are, and where
/// they stand.
class KvCache {
 public:
  virtual ~KvCache() = default;

  /// Makes room for any one of these.
  virtual void reserve(const std::vector<Workload>& workloads, c10::Device device) = 0;
  /// The next passes are of the users from this one on, counted from 0, and of tokens from that
  /// position on.
  virtual void seek(std::int64_t user, std::int64_t position) = 0;
  /// As they are arranged.
  virtual std::vector<at::Tensor> tensors() const = 0;
  virtual std::uint64_t bytes() const = 0;
  /// Whether passes add to its memory, or else it is all set aside.
  virtual bool grows() const = 0;

  // A profile times every workload on what one prompt has become by the shard's first layer.
  /// From now on it holds `batch` users with room for `context` tokens each.
  virtual void arrange(const Workload& workload) = 0;
  /// Copies what it holds as it is arranged over all the rest of its memory.
  virtual void repeat() = 0;
  /// Once it has been arranged, this undoes what a pass has added. It comes before each, untimed.
  virtual void rewind() = 0;
  virtual std::int64_t tokens_in(const c10::IValue& prompt) const = 0;
  /// The users of a decode get the prompt's tokens in turn, from `first_token` on.
  virtual c10::IValue input_for(const Workload& workload, const c10::IValue& prompt,
                                std::int64_t first_token) const = 0;
};

/// Its memory is set aside at the start. Layers get its tensors as arguments, and write to them.
class FixedCache final : public KvCache {
 public:
  explicit FixedCache(const std::vector<msg::LayerFile>& files);

  void reserve(const std::vector<Workload>& workloads, c10::Device device) override;
  void seek(std::int64_t user, std::int64_t position) override;
  std::vector<at::Tensor> tensors() const override;
  std::uint64_t bytes() const override;
  void arrange(const Workload& workload) override;
  void repeat() override;
  bool grows() const override { return false; }
  void rewind() override {}
  std::int64_t tokens_in(const c10::IValue& prompt) const override;
  c10::IValue input_for(const Workload& workload, const c10::IValue& prompt,
                        std::int64_t first_token) const override;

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

/// From the H100 on, attention prefers cuDNN, which makes a new plan for each length of the cache.
/// A profile repeats one length and would hide that, while a conversation pays it for each token.
void avoid_cudnn_attention();

}  // namespace shardprof
