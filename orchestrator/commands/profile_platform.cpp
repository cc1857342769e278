#include "orchestrator/commands/profile_platform.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "orchestrator/io/environment.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/tensor_yaml.hpp"
#include "orchestrator/system/installation.hpp"
#include "orchestrator/system/machine.hpp"

namespace shardprof {
namespace {

using yaml::Node;

/// Where the driver does not tell what the first worker takes, a second one takes as much again
/// from the free memory. That one also shows whether the device allows two.
void measure_context(Platform& platform, const std::string& device, Spawner& spawner) {
  platform.context_bytes = platform.runtime.accelerator->process_bytes;
  const std::unique_ptr<Worker> second = spawner.start();
  try {
    const std::uint64_t before = platform.runtime.accelerator->free_bytes;
    const std::uint64_t after =
        second->ask(msg::DescribeRuntime{device}).accelerator.value().free_bytes;
    if (!platform.context_bytes && after < before) platform.context_bytes = before - after;
  } catch (const WorkerFailure&) {
    platform.exclusive = true;
  }
}

Budget budget_of(const Platform& platform, const ProfileCommand& command) {
  // Each worker costs its channel and its input's segment; the rest is for our own files.
  constexpr std::uint64_t spare_files = 32;
  const std::uint64_t files = std::max(raise_open_file_limit(), spare_files + 2);
  const std::uint64_t available = available_memory_bytes();
  Budget budget{.memory = {command.memory_budget_bytes.value_or(available / 2), no_limit},
                .largest_range = {command.memory_budget_bytes.value_or(available), no_limit},
                .most_workers = platform.exclusive ? 1 : (files - spare_files) / 2};
  if (const auto& accelerator = platform.runtime.accelerator) {
    budget.memory.device_bytes = command.device_budget_bytes.value_or(accelerator->free_bytes / 2);
    budget.largest_range.device_bytes =
        command.device_budget_bytes.value_or(accelerator->free_bytes);
  }
  return budget;
}

/// The variables that steer threads, kernels and allocators.
Node describe_environment() {
  constexpr std::array prefixes{"OMP_",
                                "KMP_",
                                "GOMP_",
                                "MKL_",
                                "OPENBLAS_",
                                "DNNL_",
                                "ONEDNN_",
                                "ATEN_",
                                "MALLOC_",
                                "LD_PRELOAD=",
                                "GLIBC_TUNABLES=",
                                "CUBLAS",
                                "PYTORCH_JIT",
                                "PYTORCH_TENSOREXPR",
                                "PYTORCH_ALLOC_CONF=",
                                "PYTORCH_CUDA_ALLOC_CONF=",
                                "TORCH_ALLOW_TF32",
                                "TORCH_CUDNN_",
                                "NVIDIA_TF32_OVERRIDE=",
                                "CUDA_VISIBLE_DEVICES=",
                                "CUDA_LAUNCH_BLOCKING=",
                                "CUDA_MODULE_LOADING="};
  std::set<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.insert(*entry);
  Node node = yaml::map();
  for (const std::string& entry : entries) {
    if (std::ranges::any_of(prefixes,
                            [&](const char* start) { return entry.starts_with(start); })) {
      const std::size_t equals = entry.find('=');
      node.set(entry.substr(0, equals), yaml::text(entry.substr(equals + 1)));
    }
  }
  return node;
}

Node describe_system(const msg::Runtime& runtime) {
  Node system = describe_machine();
  system.set("cpu_capability", yaml::text(runtime.cpu_capability));
  const std::string governor = cpu_attribute(*allowed_cpus().begin(), "cpufreq/scaling_governor");
  if (!governor.empty()) system.set("cpu_governor", yaml::text(governor));
  if (const auto& accelerator = runtime.accelerator) {
    system.set("accelerator", yaml::text(accelerator->name));
    system.set("accelerator_memory_bytes", bytes_to_yaml(accelerator->total_bytes));
    if (!accelerator->driver.empty()) system.set("driver", yaml::text(accelerator->driver));
  }
  system.set("libtorch", yaml::text(runtime.libtorch));
  system.set("blas", yaml::text(runtime.blas));
  system.set("shardprof", yaml::text(version()));
  return system;
}

/// A key is there even when it has no value of its own, so that one run's cannot stay behind
/// among another's.
Node describe_settings(const Platform& platform, const ProfileCommand& command) {
  const StoppingRule& rule = command.rule;
  const Node automatic = yaml::text("auto");
  const std::optional<double> quota = cpu_quota();
  Node settings;
  settings.set("device", yaml::text(platform.runtime.device));
  settings.set("threads", yaml::integer(platform.runtime.threads));
  settings.set("cpus", yaml::text(cpus_text(allowed_cpus())));
  settings.set("cpu_quota", quota ? yaml::number(*quota) : yaml::text("none"));
  settings.set("warmup_passes",
               rule.warmup_passes ? yaml::integer(*rule.warmup_passes) : automatic);
  settings.set("iterations", rule.iterations ? yaml::integer(*rule.iterations) : automatic);
  settings.set("max_time", rule.max_time_s ? yaml::number(*rule.max_time_s) : automatic);
  settings.set("memory_budget_bytes", bytes_to_yaml(platform.budget.memory.host_bytes));
  if (platform.runtime.accelerator) {
    settings.set("device_memory_budget_bytes", bytes_to_yaml(platform.budget.memory.device_bytes));
  }
  settings.set("spawn", yaml::text(command.spawn == Spawn::fork ? "fork" : "exec"));
  settings.set("libraries", yaml::list_of(command.libraries, yaml::text));
  settings.set("environment", describe_environment());
  return settings;
}

}  // namespace

std::uint64_t Platform::budgeted_context_bytes() const {
  constexpr std::uint64_t large_context_bytes = 1'000'000'000;
  if (!runtime.accelerator) return 0;
  const std::uint64_t in_use = runtime.accelerator->total_bytes - runtime.accelerator->free_bytes;
  return context_bytes.value_or(std::min(in_use, large_context_bytes));
}

GpuMonitor Platform::gpu_monitor() const {
  const auto index = parse_integer(runtime.device.substr(runtime.device.find(':') + 1));
  return {runtime.accelerator.value().bus_id, static_cast<unsigned>(index.value_or(0))};
}

int choose_threads(const ProfileCommand& command) {
  if (command.threads) return *command.threads;
  for (const char* name : {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}) {
    if (!variable(name).empty()) return 0;  // LibTorch reads it
  }
  return default_threads(allowed_cpus());
}

Platform find_platform(const ProfileCommand& command, Spawner& spawner) {
  // Not a forked one, whose memory would lack the library pages that its parent has touched.
  const std::unique_ptr<Worker> first = spawner.start_anew();
  Platform platform{first->ask(msg::DescribeRuntime{command.device})};
  first->pause();
  if (platform.runtime.accelerator) {
    measure_context(platform, command.device, spawner);
  } else {
    platform.idle_worker_bytes =
        command.spawn == Spawn::exec
            ? platform.runtime.resident_bytes
            : spawner.start()->ask(msg::DescribeRuntime{command.device}).resident_bytes;
  }
  platform.budget = budget_of(platform, command);
  return platform;
}

Results describe_platform(const Platform& platform, const ProfileCommand& command) {
  Results results{.system = describe_system(platform.runtime),
                  .settings = describe_settings(platform, command)};
  for (const auto& [key, value] : command.labels) results.labels.set(key, yaml::text(value));
  results.runtime.set("resident_bytes", bytes_to_yaml(platform.runtime.resident_bytes));
  if (platform.context_bytes) {
    results.runtime.set("device_bytes", bytes_to_yaml(*platform.context_bytes));
  }
  return results;
}

}  // namespace shardprof
