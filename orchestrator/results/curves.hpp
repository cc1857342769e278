// A layer's cost at any prompt, context and batch, from the few points that were measured.
//
// Decoding is linear between the nearest points, first in the context and then in the batch, which
// is exact for a cost that is linear in each and in their product. A batch with one point grows
// with the context as its neighbours do. Prefill also has the square of the length, whose factor
// comes from the three longest prompts. Where attention works in tiles, their count takes the place
// of the square.
#pragma once

#include "orchestrator/results/results.hpp"

namespace shardprof {

/// By x.
using Line = std::map<double, double>;

/// `bend` is the factor of x squared. Below the first point it is flat, and it never falls beyond
/// the last.
double along(const Line& line, double x, double bend = 0);

struct PassCost {
  double time_s = 0;  // within a stage
  double copy_in_s = 0;
  double copy_out_s = 0;
  std::optional<QueuedTime> queued;
  double peak_bytes = 0;

  bool operator==(const PassCost&) const = default;
};

struct Curves {
  std::vector<std::pair<Workload, PassCost>> points;
  std::uint64_t kv_bytes_per_token = 0;
  std::int64_t kv_window = 0;
  std::uint64_t state_bytes = 0;
  // Under llama.cpp:
  std::int64_t micro_batch = 0;           // for which a window has room too
  bool reads_whole_steps = false;         // of the cache, so that time rises in steps
  bool divides_cache = false;             // of one user among threads, with that same effect
  std::int64_t prompt_tile = 0;           // to which attention rounds a prompt up
  std::map<double, double> buffer_bytes;  // by context; they take the place of the peaks
  // In eager PyTorch:
  bool keeps_prompt = false;      // Its window holds a whole prompt until the first new token.
  std::int64_t state_window = 0;  // So does a window that counts as state.

  /// Of a row of results that have a `generation`.
  static Curves of(const Row& row, const Results& results);
  /// These have the part of those times that the row's routed experts take.
  static Curves of_experts(const Row& row, const Results& results);

  /// With `span`, the mean of a decode over so many contexts around its own.
  PassCost at(const Workload& workload, int span = 1) const;
  /// That one user's cache has room for.
  std::int64_t tokens_held(std::int64_t context) const;
  double cache_bytes(std::int64_t users, std::int64_t context, std::int64_t prompt = 0) const;
  /// With no decode slower than that of a larger batch.
  Curves rising_with_batch() const;
  bool operator==(const Curves&) const = default;
};

/// Up to which a decode of that batch lies between points. Large batches have shorter ones.
std::int64_t longest_measured_context(const Results& results, std::int64_t batch);

/// A table that marks times beyond that context with a tilde ends with this.
constexpr const char* beyond_note = "~ Beyond what was measured.\n";

/// The same for all the layers that have a row, as one stage.
class ModelCurves {
 public:
  explicit ModelCurves(const Results& results);

  double time_s(const Workload& workload, int span = 1) const;
  /// Of one user's prompt and answer.
  double answer_s(const Generation& generation) const;
  double peak_bytes(const Workload& workload) const;
  double cache_bytes(std::int64_t users, std::int64_t context) const;
  /// The share by which `time_s` would be off there, had that point not been measured.
  double error_without(const Workload& workload) const;

 private:
  std::vector<Curves> layers_;
};

/// Of results that have flash attention both ways: as if they had only one. Other results stay.
Results with_attention(Results results, bool flash_attention);
/// The same, with whichever gives the answer that was profiled sooner.
Results with_quicker_attention(Results results);

}  // namespace shardprof
