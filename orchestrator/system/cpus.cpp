#include "orchestrator/system/cpus.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "common/error.hpp"
#include "common/text.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/system/cgroup.hpp"

namespace shardprof {
namespace {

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

int default_threads(const Cpus& cpus, const fs::path& root) {
  const auto count = static_cast<double>(cores_of(cpus, root).size());
  return std::max(1, static_cast<int>(std::min(count, cpu_quota(root).value_or(count))));
}

}  // namespace shardprof
