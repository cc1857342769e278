#pragma once

#include <functional>

#include "orchestrator/results/news.hpp"

namespace shardprof::fleet {

/// Rank 0 has given up, so the request under way is of no more use. It is no `Error`, so that
/// nothing takes it for a fault of this rank.
struct Dismissed : std::exception {};

/// How a rank keeps in touch with rank 0 while it works on a request. Each may throw `Dismissed`.
struct Uplink {
  /// Several times a second, whatever is being timed.
  std::function<void()> attend = [] {};
  /// While nothing is.
  std::function<void()> pause = [] {};
  std::function<void(News news, bool waits)> tell;
};

}  // namespace shardprof::fleet
