#include "orchestrator/base/machine.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <fstream>
#include <map>
#include <sched.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include "common/error.hpp"
#include "common/os.hpp"
#include "common/text.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

struct Cgroup {
  fs::path folder;
  bool version2 = false;

  /// The number in one of its files; empty if the file is absent or says "max".
  std::optional<std::uint64_t> number(const std::string& file) const;
};

std::optional<std::uint64_t> Cgroup::number(const std::string& file) const {
  std::ifstream stream(folder / file);
  std::uint64_t value = 0;
  return stream >> value ? std::optional(value) : std::nullopt;
}

/// The cgroups whose limits bind this process for that controller: its own and their ancestors.
/// Some may not exist, since a container sees only part of the tree.
std::vector<Cgroup> own_cgroups(const std::string& controller, const fs::path& root) {
  std::vector<Cgroup> groups;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // "4:memory:/a/b" in version 1, "0::/a/b" in version 2.
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() < 3) continue;
    const bool version2 = fields[1].empty();
    if (!version2 && std::ranges::count(split(fields[1], ','), controller) == 0) continue;
    fs::path folder = root / "sys/fs/cgroup" / fields[1];
    groups.push_back({folder, version2});
    const fs::path path = line.substr(fields[0].size() + fields[1].size() + 2);
    for (const fs::path& part : path.relative_path()) groups.push_back({folder /= part, version2});
  }
  return groups;
}

constexpr int most_cpus = 8192;  // the kernel's own limit

struct CpuMask {
  std::vector<cpu_set_t> sets = std::vector<cpu_set_t>(most_cpus / CPU_SETSIZE);
  std::size_t bytes = sets.size() * sizeof(cpu_set_t);
};

std::optional<double> quota_of(const Cgroup& group) {
  // "max 100000" in version 2, and a quota of -1 in version 1, mean none.
  double quota = 0;
  double period = 0;
  if (group.version2) {
    std::ifstream(group.folder / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group.folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group.folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

std::string cpu_name() {
  const ProcFile info("/proc/cpuinfo");
  for (const char* key : {"model name", "Model", "Hardware", "cpu", "uarch"}) {
    if (auto name = info.text(key)) return *name;
  }
  // Arm servers give only codes.
  return fmt::format("implementer {} part {}", info.text("CPU implementer").value_or("unknown"),
                     info.text("CPU part").value_or("unknown"));
}

std::optional<std::uint64_t> memory_limit(const Cgroup& group) {
  auto limit = group.number(group.version2 ? "memory.max" : "memory.limit_in_bytes");
  if (const auto high = group.number("memory.high")) limit = std::min(*high, limit.value_or(*high));
  return limit;
}

/// The room left in one cgroup, counting page cache as free, as the kernel drops it on demand.
std::optional<std::uint64_t> memory_headroom(const Cgroup& group) {
  const auto limit = memory_limit(group);
  if (!limit) return std::nullopt;
  std::uint64_t used =
      group.number(group.version2 ? "memory.current" : "memory.usage_in_bytes").value_or(0);
  const ProcFile statistics(group.folder / "memory.stat", ' ');
  for (const std::string list : {"inactive_file", "active_file"}) {
    const std::string key = group.version2 ? list : "total_" + list;
    if (statistics.text(key)) used -= std::min(used, statistics.bytes(key));
  }
  return *limit - std::min(*limit, used);
}

}  // namespace

Cpus parse_cpus(const std::string& text) {
  Cpus cpus;
  for (const std::string& part : split(text, ',')) {
    const auto span = parse_span(part, 0, most_cpus - 1);
    if (!span) throw UsageError("'" + text + "' is not a list of CPUs; write one such as 0-3,8");
    for (int cpu = span->first; cpu <= span->second; ++cpu) cpus.insert(cpu);
  }
  return cpus;
}

std::string cpus_text(const Cpus& cpus) {
  std::vector<std::string> spans;
  for (const int first : cpus) {
    if (cpus.contains(first - 1)) continue;
    int last = first;
    while (cpus.contains(last + 1)) ++last;
    spans.push_back(last == first ? std::to_string(first) : fmt::format("{}-{}", first, last));
  }
  return join(spans, ",");
}

Cpus allowed_cpus(int pid) {
  CpuMask mask;
  if (::sched_getaffinity(pid, mask.bytes, mask.sets.data()) != 0) {
    throw os_error("cannot read which CPUs are allowed");
  }
  Cpus cpus;
  for (int cpu = 0; cpu < most_cpus; ++cpu) {
    if (CPU_ISSET_S(cpu, mask.bytes, mask.sets.data())) cpus.insert(cpu);
  }
  return cpus;
}

void pin_to(const Cpus& cpus) {
  const Cpus before = allowed_cpus();
  CpuMask mask;
  for (const int cpu : cpus) CPU_SET_S(cpu, mask.bytes, mask.sets.data());
  // The kernel drops those that are absent or forbidden, and fails only if none is left.
  if (::sched_setaffinity(0, mask.bytes, mask.sets.data()) != 0 || allowed_cpus() != cpus) {
    throw UsageError(fmt::format("--cpus {} names CPUs that cannot be used; choose from {}",
                                 cpus_text(cpus), cpus_text(before)));
  }
}

void pin_threads_of(int pid, const Cpus& cpus) {
  CpuMask mask;
  for (const int cpu : cpus) CPU_SET_S(cpu, mask.bytes, mask.sets.data());
  std::error_code gone;
  for (const auto& thread : fs::directory_iterator(fmt::format("/proc/{}/task", pid), gone))
    ::sched_setaffinity(std::stoi(thread.path().filename()), mask.bytes, mask.sets.data());
}

std::string cpu_attribute(int cpu, const std::string& name, const fs::path& root) {
  std::ifstream file(root / fmt::format("sys/devices/system/cpu/cpu{}", cpu) / name);
  std::string line;
  std::getline(file, line);
  return line;
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> least;
  for (const Cgroup& group : own_cgroups("cpu", root)) {
    if (const auto quota = quota_of(group)) least = std::min(*quota, least.value_or(*quota));
  }
  return least;
}

std::vector<Cpus> cores_of(const Cpus& cpus, const fs::path& root) {
  std::map<std::string, std::size_t> numbers;
  std::vector<Cpus> cores;
  for (const int cpu : cpus) {
    const std::string siblings = cpu_attribute(cpu, "topology/thread_siblings_list", root);
    const auto [core, is_new] =
        numbers.emplace(siblings.empty() ? std::to_string(cpu) : siblings, cores.size());
    if (is_new) cores.emplace_back();
    cores[core->second].insert(cpu);
  }
  return cores;
}

std::optional<std::uint64_t> cpu_cache_bytes(const Cpus& cpus, const fs::path& root) {
  std::map<std::pair<int, std::string>, std::uint64_t> caches;  // by index, and who shares it
  for (const int cpu : cpus) {
    for (int index = 0;; ++index) {
      const std::string folder = fmt::format("cache/index{}/", index);
      const std::string size = cpu_attribute(cpu, folder + "size", root);
      if (!size.ends_with('K')) break;
      caches[{index, cpu_attribute(cpu, folder + "shared_cpu_list", root)}] =
          1024 * parse_integer(size.substr(0, size.size() - 1)).value_or(0);
    }
  }
  std::uint64_t bytes = 0;
  for (const auto& [cache, size] : caches) bytes += size;
  return bytes > 0 ? std::optional(bytes) : std::nullopt;
}

int default_threads(const Cpus& cpus, const fs::path& root) {
  const auto count = static_cast<double>(cores_of(cpus, root).size());
  return std::max(1, static_cast<int>(std::min(count, cpu_quota(root).value_or(count))));
}

std::string hostname() {
  utsname kernel{};
  ::uname(&kernel);
  return kernel.nodename;
}

Machine describe_machine() {
  utsname kernel{};
  ::uname(&kernel);
  std::string distribution = ProcFile("/etc/os-release", '=').text("PRETTY_NAME").value_or("Linux");
  std::erase(distribution, '"');
  return {.cpu = cpu_name(),
          .architecture = kernel.machine,
          .cores = ::sysconf(_SC_NPROCESSORS_ONLN),
          .memory_bytes = total_memory_bytes(),
          .os = fmt::format("{}, kernel {}", distribution, kernel.release)};
}

std::uint64_t total_memory_bytes(const fs::path& root) {
  std::uint64_t total = ProcFile(root / "proc/meminfo").bytes("MemTotal");
  for (const Cgroup& group : own_cgroups("memory", root))
    total = std::min(total, memory_limit(group).value_or(total));
  return total;
}

std::uint64_t available_memory_bytes(const fs::path& root) {
  std::uint64_t available = ProcFile(root / "proc/meminfo").bytes("MemAvailable");
  for (const Cgroup& group : own_cgroups("memory", root)) {
    available = std::min(available, memory_headroom(group).value_or(available));
  }
  return available;
}

std::uint64_t raise_open_file_limit() {
  // Some containers allow a billion, which makes closing them all in a new process slow.
  constexpr rlim_t enough = 1 << 16;
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{std::max(limit.rlim_cur, std::min(limit.rlim_max, enough)), limit.rlim_max};
  return ::setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

}  // namespace shardprof
