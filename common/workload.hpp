// What is asked of a layer: a kind of pass, at a point on named axes.
//
// A measurement is of a range of layers under one workload. A dimension of a tensor is a number, or
// a multiple of an axis.
#pragma once

#include <array>
#include <cstdint>

namespace shardprof {

enum class Optimizer { adamw, sgd };

struct Workload {
  enum class Kind { forward, backward, prefill, decode, train };
  enum class Axis { batch, tokens, context };

  Kind kind = Kind::forward;
  std::int64_t batch = 0;
  // Of each sample, in generation:
  std::int64_t tokens = 0;                 // that enter
  std::int64_t context = 0;                // that are in the cache once those are
  bool without_flash = false;              // where flash attention is measured both ways
  Optimizer optimizer = Optimizer::adamw;  // in training

  /// One user's prompt.
  static Workload prefill(std::int64_t tokens) { return {Kind::prefill, 1, tokens, tokens}; }
  /// One more token for each of so many users.
  static Workload decode(std::int64_t batch, std::int64_t context) {
    return {Kind::decode, batch, 1, context};
  }

  bool generates() const { return kind == Kind::prefill || kind == Kind::decode; }
  bool trains() const { return kind == Kind::train; }
  std::int64_t on(Axis axis) const;
  bool operator==(const Workload&) const = default;
};

struct AxisEntry {
  Workload::Axis axis;
  const char* name;  // in manifests and results files
  std::int64_t Workload::* value;
};

/// In the order of `Workload::Axis`.
constexpr std::array workload_axes{
    AxisEntry{Workload::Axis::batch, "batch", &Workload::batch},
    AxisEntry{Workload::Axis::tokens, "tokens", &Workload::tokens},
    AxisEntry{Workload::Axis::context, "context", &Workload::context},
};

inline const AxisEntry& entry_of(Workload::Axis axis) {
  return workload_axes.at(static_cast<std::size_t>(axis));
}

inline std::int64_t Workload::on(Axis axis) const { return this->*entry_of(axis).value; }

}  // namespace shardprof
