#include "orchestrator/fleet/binding.hpp"

#include <fmt/format.h>
#include <fstream>
#include <unistd.h>

#include "common/os.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/machine.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof::fleet {
namespace {

/// The CPUs of mpirun, or of its daemon on this host: those that the job has been allowed. A script
/// may stand between it and us, and is bound as we are.
std::optional<Cpus> cpus_of_launcher() {
  static const std::set<std::string> names{"prterun", "prted", "prte",   "mpirun",
                                           "mpiexec", "orted", "orterun"};
  for (std::int64_t pid = ::getppid(); pid > 0;) {
    const ProcFile status(fmt::format("/proc/{}/status", pid));
    if (names.contains(status.text("Name").value_or("")))
      return allowed_cpus(static_cast<int>(pid));
    pid = parse_integer(status.text("PPid").value_or("")).value_or(0);
  }
  return std::nullopt;
}

void leave_binding(Console& console) {
  const Launcher launcher = find_launcher();
  const Cpus bound = allowed_cpus();
  if (const auto all = launcher.is_mpirun ? cpus_of_launcher() : std::nullopt) {
    const Cpus share = share_of(cores_of(*all), launcher.local_rank, launcher.local_ranks);
    pin_to(share);
    if (share.size() <= bound.size()) return;
    console.note(
        fmt::format("mpirun bound this rank to CPUs {}, so it has moved to {}; "
                    "--keep-binding prevents that",
                    cpus_text(bound), cpus_text(share)));
    return;
  }
  // Under srun the other CPUs may be another job's.
  const long online = ::sysconf(_SC_NPROCESSORS_ONLN);
  if (launcher.ranks > 1 && cores_of(bound).size() == 1 && std::ssize(bound) < online) {
    console.warning(
        fmt::format("this rank is bound to one core of {} CPUs, so it runs on one thread; ask for "
                    "more, as with "
                    "srun's --cpus-per-task, or accept that with --keep-binding",
                    online));
  }
}

/// Containers and network namespaces have their host's.
std::string kernel_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id.empty() ? hostname() : id;
}

}  // namespace

Cpus share_of(const std::vector<Cpus>& cores, int local_rank, int local_ranks) {
  const std::size_t each = std::max<std::size_t>(cores.size() / local_ranks, 1);
  Cpus share;
  for (std::size_t i = 0; i < each; ++i) {
    const Cpus& core = cores[(local_rank * each + i) % cores.size()];
    share.insert(core.begin(), core.end());
  }
  return share;
}

rpc::Introduction bind_rank(const RankOptions& options, const std::optional<Cpus>& asked,
                            Console& console) {
  console.speak_as(options.host.empty() ? hostname() : options.host);
  catch_signals();
  if (asked) {
    pin_to(*asked);
  } else if (!options.keep_binding) {
    leave_binding(console);
  }
  return {.hostname = hostname(),
          .name = options.host,
          .machine = options.machine.empty() ? kernel_id() : options.machine,
          .cpu = describe_machine().cpu,
          .cpus = allowed_cpus(),
          .available_bytes = available_memory_bytes()};
}

std::string own_device(const std::string& device, Spawner& spawner) {
  const int local_rank = find_launcher().local_rank;
  if (local_rank == 0 || device != device_kind(device) || device == "cpu") return device;
  const int count = spawner.start()->ask(msg::DescribeRuntime{device}).accelerator.value().count;
  return fmt::format("{}:{}", device, local_rank % count);
}

}  // namespace shardprof::fleet
