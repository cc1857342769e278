#include "orchestrator/base/disturbances.hpp"

#include <chrono>
#include <fmt/format.h>
#include <fstream>
#include <iterator>
#include <numeric>
#include <sstream>
#include <unistd.h>

#include "common/os.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

/// The words of a line of counters, in seconds; 0 for one that is no number.
std::vector<double> tick_fields(const std::string& line, std::size_t at_least) {
  std::vector<double> fields;
  std::istringstream words(line);
  const auto ticks_per_s = static_cast<double>(::sysconf(_SC_CLK_TCK));
  for (std::string word; words >> word;) {
    fields.push_back(parse_number(word).value_or(0) / ticks_per_s);
  }
  fields.resize(std::max(fields.size(), at_least));
  return fields;
}

std::string first_line(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

double cpu_seconds_of(int pid, const fs::path& root) {
  const std::string line = first_line(root / "proc" / std::to_string(pid) / "stat");
  // After the name: utime, stime, cutime and cstime are the 12th to the 15th.
  const std::vector<double> fields = tick_fields(line.substr(line.rfind(')') + 1), 15);
  return std::accumulate(fields.begin() + 11, fields.begin() + 15, 0.0);
}

/// Intel's processors count how often heat slows them. On Arm boards the kernel does the slowing,
/// with a cooling device. AMD's show only their temperature.
void read_heat(Activity& activity, const Cpus& cpus, const fs::path& root) {
  constexpr std::int64_t amd_limit_millidegrees = 95'000;
  const auto number = [](const fs::path& file) {
    return parse_integer(first_line(file)).value_or(0);
  };
  for (const int cpu : cpus) {
    activity.thermal_events +=
        parse_integer(cpu_attribute(cpu, "thermal_throttle/core_throttle_count", root)).value_or(0);
  }
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator(root / "sys/class/thermal", absent)) {
    const std::string type = first_line(device / "type");
    if (!type.starts_with("cpufreq-") && !type.starts_with("thermal-cpufreq") &&
        type != "Processor")
      continue;
    activity.thermal_events += number(device / "stats/total_trans");
    activity.is_hot |= number(device / "cur_state") > 0;
  }
  for (const fs::path& sensor : fs::directory_iterator(root / "sys/class/hwmon", absent)) {
    const std::string name = first_line(sensor / "name");
    activity.is_hot |=
        name == "k10temp" && number(sensor / "temp1_input") >= amd_limit_millidegrees;
  }
}

}  // namespace

Activity read_cpu_use(const Cpus& cpus, const fs::path& root) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  Activity activity{.clock_s = std::chrono::duration<double>(now).count()};
  const ProcFile stat(root / "proc/stat", ' ');
  for (const int cpu : cpus) {
    // user, nice, system, idle, iowait, irq, softirq, steal
    const auto fields = tick_fields(stat.text(fmt::format("cpu{}", cpu)).value_or(""), 8);
    activity.idle_s += fields[3] + fields[4];
    activity.counted_s += std::accumulate(fields.begin(), fields.begin() + 8, 0.0);
  }
  return activity;
}

Activity read_activity(const Cpus& cpus, const std::vector<int>& own, const fs::path& root) {
  Activity activity = read_cpu_use(cpus, root);
  for (const int pid : own) activity.own_s += cpu_seconds_of(pid, root);
  read_heat(activity, cpus, root);
  const ProcFile paging(root / "proc/vmstat", ' ');
  for (const char* key : {"pswpin", "pswpout"}) {
    if (paging.text(key)) activity.swapped_pages += paging.bytes(key);
  }
  return activity;
}

std::vector<std::string> disturbances(const Activity& before, const Activity& after, int cpus,
                                      int threads, const std::string& again) {
  constexpr double shortest_s = 0.25;  // the counters move in steps of 10 ms
  constexpr double harmless_cpus = 0.2;
  constexpr std::uint64_t harmless_pages = 256;
  std::vector<std::string> warnings;
  const double elapsed_s = after.clock_s - before.clock_s;
  if (elapsed_s >= shortest_s && after.counted_s > before.counted_s) {
    // Idle time is exact, where busy time is only sampled.
    const double others =
        cpus - (after.idle_s - before.idle_s + after.own_s - before.own_s) / elapsed_s;
    if (others > std::max(cpus - threads, 0) + harmless_cpus) {
      warnings.push_back(fmt::format(
          "the machine was busy: other work took {:.1f} of its {}, so times are too long. Stop "
          "that work or choose idle CPUs with --cpus, and {}",
          others, counted(cpus, "CPU"), again));
    }
  }
  if (after.swapped_pages > before.swapped_pages + harmless_pages) {
    const auto pages = static_cast<double>(after.swapped_pages - before.swapped_pages);
    warnings.push_back(
        fmt::format("the machine was swapping ({}), which slows passes. Free some memory, or "
                    "profile with a lower --memory-budget or -b, and {}",
                    format_bytes(pages * static_cast<double>(::sysconf(_SC_PAGESIZE))), again));
  }
  if (after.thermal_events > before.thermal_events || after.is_hot) {
    warnings.emplace_back(
        "the CPU lowered its frequency because it was hot. Unless it does so in service too, cool "
        "it and " +
        again);
  }
  return warnings;
}

std::optional<std::string> scaling_governor(const Cpus& cpus, const fs::path& root) {
  for (const int cpu : cpus) {
    const auto setting = [&](const std::string& name) {
      return cpu_attribute(cpu, "cpufreq/scaling_" + name, root);
    };
    std::string governor = setting("governor");
    const bool is_fixed =
        governor == "performance" || governor == "userspace" ||
        (!setting("min_freq").empty() && setting("min_freq") == setting("max_freq"));
    if (!governor.empty() && !is_fixed) return governor;
  }
  return std::nullopt;
}

std::optional<std::string> scaling_warning(const Cpus& cpus) {
  const std::optional<std::string> governor = scaling_governor(cpus);
  if (!governor) return std::nullopt;
  return fmt::format(
      "the CPU's frequency scales with its load (governor {}), which makes times vary; fix it "
      "with `sudo cpupower frequency-set -g performance`, unless it will scale in service too",
      *governor);
}

}  // namespace shardprof
