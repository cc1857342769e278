#pragma once

#include <chrono>
#include <vector>

namespace shardprof::fleet {

/// Sleeps between two looks at MPI: the longer nothing has happened, the longer. So a wait takes
/// next to no CPU time, and ends late by a small share of its length.
class Backoff {
 public:
  using Seconds = std::chrono::duration<double>;

  /// The longest sleeps: where a network's buffers may be filling or draining, and elsewhere.
  static constexpr Seconds brief{0.001};
  static constexpr Seconds idle{0.02};

  /// Returns early if one of the descriptors can be read. Throws `Interrupted`.
  void rest(Seconds longest, const std::vector<int>& fds = {});
  /// Something has happened.
  void reset() { idle_since_ = Clock::now(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point idle_since_ = Clock::now();
  Clock::time_point last_look_ = idle_since_;
  bool has_slept_ = false;
};

}  // namespace shardprof::fleet
