#include "orchestrator/system/machine.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include <algorithm>

#include "common/proc_file.hpp"
#include "orchestrator/io/tensor_yaml.hpp"
#include "orchestrator/system/cgroup.hpp"

namespace shardprof {
namespace {

std::string cpu_name() {
  const ProcFile info("/proc/cpuinfo");
  for (const char* key : {"model name", "Model", "Hardware", "cpu", "uarch"}) {
    if (auto name = info.text(key)) return *name;
  }
  // Arm servers give only codes.
  return fmt::format("implementer {} part {}", info.text("CPU implementer").value_or("unknown"),
                     info.text("CPU part").value_or("unknown"));
}

/// The room left in one cgroup, counting page cache as free, as the kernel drops it on demand.
std::optional<std::uint64_t> memory_headroom(const Cgroup& group) {
  auto limit = group.number(group.version2 ? "memory.max" : "memory.limit_in_bytes");
  if (const auto high = group.number("memory.high")) limit = std::min(*high, limit.value_or(*high));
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

yaml::Node describe_machine() {
  utsname kernel{};
  ::uname(&kernel);
  std::string distribution = ProcFile("/etc/os-release", '=').text("PRETTY_NAME").value_or("Linux");
  std::erase(distribution, '"');
  yaml::Node node;
  node.set("cpu", yaml::text(cpu_name()));
  node.set("architecture", yaml::text(kernel.machine));
  node.set("cores", yaml::integer(::sysconf(_SC_NPROCESSORS_ONLN)));
  node.set("memory_bytes", bytes_to_yaml(ProcFile("/proc/meminfo").bytes("MemTotal")));
  node.set("os", yaml::text(fmt::format("{}, kernel {}", distribution, kernel.release)));
  return node;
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
