// Makes a part of one core stand for a host. Loaded into a worker of one thread, it lets that run
// only in its slice of each period: from $SLICE_START to $SLICE_END, as shares of it. The periods
// are those of the machine's clock, so two hosts can have one core without ever competing.
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <string>

namespace {

constexpr std::int64_t period_ns = 3'000'000;
constexpr std::int64_t ns_per_s = 1'000'000'000;

std::int64_t offset_ns(const char* name) {
  const char* share = std::getenv(name);
  return share != nullptr ? static_cast<std::int64_t>(std::stod(share) * period_ns) : 0;
}

const std::int64_t start_ns = offset_ns("SLICE_START");
const std::int64_t end_ns = offset_ns("SLICE_END");

/// The next time at that offset in a period.
timespec next(std::int64_t offset) {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC, &now);
  const std::int64_t periods = (now.tv_sec * ns_per_s + now.tv_nsec - offset) / period_ns + 1;
  const std::int64_t then_ns = periods * period_ns + offset;
  return {then_ns / ns_per_s, then_ns % ns_per_s};
}

void wait_for_slice(int /*signal*/) {
  const timespec start = next(start_ns);
  const timespec end = next(end_ns);
  // A signal that comes late, as to a worker that was stopped, may find it inside its slice.
  if (start.tv_sec * ns_per_s + start.tv_nsec > end.tv_sec * ns_per_s + end.tv_nsec) return;
  ::clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &start, nullptr);
}

bool start_slicing() {
  if (start_ns == end_ns) return false;
  std::signal(SIGALRM, wait_for_slice);
  timer_t timer{};
  const itimerspec ends{{0, period_ns}, next(end_ns)};
  if (::timer_create(CLOCK_MONOTONIC, nullptr, &timer) != 0 ||
      ::timer_settime(timer, TIMER_ABSTIME, &ends, nullptr) != 0) {
    std::abort();
  }
  return true;
}

[[maybe_unused]] const bool is_slicing = start_slicing();

}  // namespace
