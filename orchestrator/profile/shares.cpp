#include "orchestrator/profile/shares.hpp"

#include <fmt/format.h>
#include <ranges>

#include "orchestrator/base/units.hpp"

namespace shardprof {

ModelRequest share_of(ModelRequest whole, int degree) {
  whole.source.exported.tensor_parallel = degree;
  return whole;
}

void check_degrees(const ProfileSetup& setup, const ModelRequest& whole,
                   const std::vector<int>& degrees, std::optional<int> batch_size, Spawner& spawner,
                   Console& console) {
  if (setup.description.degree() != whole.source.exported.tensor_parallel)
    throw UsageError("these layers are one rank's share; name the whole model with -m");
  for (const int degree : degrees | std::views::reverse)
    set_up_profile(share_of(whole, degree), batch_size, {}, nullptr, spawner, console);
}

std::uint64_t largest_collective_bytes(const ProfileSetup& share) {
  std::uint64_t largest = 0;
  for (const Workload& workload : share.description.workloads()) {
    for (const LayerInfo& layer : share.model.manifest.layers) {
      for (const Collective& one : layer.collectives)
        largest = std::max(largest, one.bytes_at(workload));
    }
  }
  return largest;
}

std::vector<CollectiveTimes> time_collectives(const ProfileHost& host, int degree,
                                              std::uint64_t largest_bytes, Console& console) {
  // From the first size on, the time is in proportion to the size.
  constexpr std::uint64_t linear_bytes = 4 << 20;
  constexpr std::uint64_t most_bytes = 64 << 20;
  constexpr std::uint64_t step = 8;
  const msg::RuntimeInfo& runtime = host.platform().runtime;
  const int threads = runtime.accelerator ? 1 : runtime.threads;
  const int room =
      runtime.accelerator ? runtime.accelerator->count : default_threads(allowed_cpus()) / threads;
  const auto give_up = [&](const std::string& cause) {
    console.note(fmt::format(
        "the all-reduce between {} ranks is not measured, as {}; give a plan its --interconnect",
        degree, cause));
    return std::vector<CollectiveTimes>();
  };
  if (room < degree) {
    return give_up(runtime.accelerator ? "this host has " + counted(room, "device")
                                       : "this host has cores for " + counted(room, "rank"));
  }
  std::vector<std::string> arguments{device_kind(runtime.device), std::to_string(degree),
                                     std::to_string(threads)};
  for (std::uint64_t bytes = 2 << 10;; bytes *= step) {
    arguments.push_back(std::to_string(bytes));
    if (bytes >= std::clamp(largest_bytes, linear_bytes, most_bytes)) break;
  }
  console.note(fmt::format("timing the all-reduce between {} ranks", degree));
  try {
    const std::string output =
        run_python("shardprof_export.collectives", arguments, host.request().timeout_s);
    // A backend may print before it.
    return from_yaml<std::vector<CollectiveTimes>>(yaml::parse(split(output, '\n').back()));
  } catch (const Error& error) {
    return give_up(fmt::format("it failed ({})", error.what()));
  }
}

}  // namespace shardprof
