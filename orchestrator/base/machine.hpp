// The CPUs and memory that this process and its workers may use. `root` holds proc/ and sys/.
//
// hwloc is not used, since it would replace only `cores_of` and `cpu_cache_bytes`, and would have
// to ship in the wheel.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "orchestrator/base/files.hpp"

namespace shardprof {

using Cpus = std::set<int>;

/// "0-3,8", as taskset takes it. Throws `UsageError`.
Cpus parse_cpus(const std::string& text);
std::string cpus_text(const Cpus& cpus);

/// Of this process, or of another.
Cpus allowed_cpus(int pid = 0);
/// Children inherit it. Throws `UsageError` unless all of them can be used.
void pin_to(const Cpus& cpus);

/// Moves the threads that a child has now, as far as the system lets it.
void pin_threads_of(int pid, const Cpus& cpus);

/// The first line of one of a CPU's files, such as "topology/core_id"; empty if it is absent.
std::string cpu_attribute(int cpu, const std::string& name, const fs::path& root = "/");

/// How many CPUs' worth of time the cgroups allow; empty if they set no limit.
std::optional<double> cpu_quota(const fs::path& root = "/");

/// The CPUs, grouped by the physical core that they share.
std::vector<Cpus> cores_of(const Cpus& cpus, const fs::path& root = "/");

/// Of all the caches that those CPUs use together; empty if the kernel does not tell.
std::optional<std::uint64_t> cpu_cache_bytes(const Cpus& cpus, const fs::path& root = "/");

/// One per physical core, as PyTorch has it, and no more than can run without being throttled.
int default_threads(const Cpus& cpus, const fs::path& root = "/");

struct Machine {
  std::string cpu;
  std::string architecture;
  std::int64_t cores = 0;
  std::uint64_t memory_bytes = 0;
  std::string os;
};

Machine describe_machine();
std::string hostname();

/// The machine's, or the limit of the container or job if that is less.
std::uint64_t total_memory_bytes(const fs::path& root = "/");
/// What this process could still use without swapping, within its cgroups' limits.
std::uint64_t available_memory_bytes(const fs::path& root = "/");

/// Raises the limit on open files as far as is allowed, and returns it.
std::uint64_t raise_open_file_limit();

}  // namespace shardprof
