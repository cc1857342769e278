#include "fleet/net/backoff.hpp"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "orchestrator/io/signals.hpp"

namespace shardprof::fleet {

void Backoff::rest(Seconds longest, const std::vector<int>& fds) {
  constexpr Seconds shortest{20e-6};
  constexpr double share_of_wait = 1.0 / 8;
  throw_if_interrupted();
  const Clock::time_point now = Clock::now();
  const Seconds look = now - std::exchange(last_look_, now);
  // MPI does not say whether a look moved any data, but one that did takes longer. So does the
  // first after a sleep, which is therefore repeated.
  if (std::exchange(has_slept_, false)) return;
  if (look > shortest) {
    idle_since_ = now;
    return;
  }
  const auto sleep = std::chrono::duration_cast<std::chrono::nanoseconds>(
      std::clamp<Seconds>(share_of_wait * (now - idle_since_), shortest, longest));
  const timespec timeout{.tv_nsec = sleep.count()};
  std::vector<pollfd> watched;
  watched.reserve(fds.size());
  for (const int fd : fds) watched.push_back({.fd = fd, .events = POLLIN});
  ::ppoll(watched.data(), watched.size(), &timeout, nullptr);
  has_slept_ = true;
}

}  // namespace shardprof::fleet
