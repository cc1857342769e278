// Operators that treat the batch as if its size were a constant.
#pragma once

#include <vector>

#include "worker/split/batch/trace.hpp"

namespace shardprof {

/// Honest models have these too, so only what they do to the output convicts them.
struct Suspect {
  enum class Deed { reshapes, picks, joins };

  Deed deed = Deed::reshapes;
  std::size_t event = 0;
  std::int64_t batch_size = 0;  // that it takes for granted
};

/// From traces at two batch sizes, as far as both get; in the order in which they run.
std::vector<Suspect> find_suspects(const Trace& a, const Trace& b);

/// Whether the dimension is in proportion to the batch size, given a tensor in each trace.
bool follows_batch(const Trace& a, const Shape& in_a, const Trace& b, const Shape& in_b,
                   std::size_t dim);

bool is_reshape(const Event& event);

}  // namespace shardprof
