// What else on the machine can spoil timings, judged by the kernel's counters before and after a
// sweep, so that nothing runs during it. `root` holds proc/ and sys/.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "orchestrator/base/machine.hpp"

namespace shardprof {

struct Activity {
  double clock_s = 0;
  double own_s = 0;      // CPU time of this process and its descendants
  double idle_s = 0;     // summed over the CPUs
  double counted_s = 0;  // idle or not; a sandbox may count nothing
  std::uint64_t swapped_pages = 0;
  std::uint64_t thermal_events = 0;  // that have lowered a CPU's frequency
  bool is_hot = false;               // at this moment, enough to lower it
};

/// Only the clock and the idle and counted times.
Activity read_cpu_use(const Cpus& cpus, const fs::path& root = "/");

/// `own` are processes whose time is ours, with that of the children they have reaped.
Activity read_activity(const Cpus& cpus, const std::vector<int>& own, const fs::path& root = "/");

/// A warning with advice for each thing that got in the way of `threads` threads on `cpus` CPUs.
std::vector<std::string> disturbances(const Activity& before, const Activity& after, int cpus,
                                      int threads,
                                      const std::string& again = "measure again with --force");

/// Finds what has got in the way on these CPUs since it was made.
class DisturbanceWatch {
 public:
  DisturbanceWatch(Cpus cpus, const std::vector<int>& own)
      : cpus_(std::move(cpus)), before_(read_activity(cpus_, own)) {}

  /// The arguments are as above.
  std::vector<std::string> warnings(const std::vector<int>& own, int threads,
                                    const std::string& again) const {
    return disturbances(before_, read_activity(cpus_, own), static_cast<int>(cpus_.size()), threads,
                        again);
  }

 private:
  Cpus cpus_;
  Activity before_;
};

/// The governor that moves one of these CPUs' frequency with its load; empty if none does.
std::optional<std::string> scaling_governor(const Cpus& cpus, const fs::path& root = "/");

/// The same as a warning with advice.
std::optional<std::string> scaling_warning(const Cpus& cpus);

}  // namespace shardprof
