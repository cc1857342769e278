#include "orchestrator/profile/host.hpp"

#include <algorithm>
#include <array>
#include <unistd.h>

#include "orchestrator/base/files.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/compiler.hpp"
#include "orchestrator/profile/job.hpp"
#include "orchestrator/profile/joint_executor.hpp"

namespace shardprof {
namespace {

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

Budget budget_of(const Platform& platform, const HostRequest& request) {
  // Each worker costs its channel and its input's segment; the rest is for our own files.
  constexpr std::uint64_t spare_files = 32;
  const std::uint64_t files = std::max(raise_open_file_limit(), spare_files + 2);
  const std::uint64_t available = available_memory_bytes();
  Budget budget{.memory = {request.memory_budget_bytes.value_or(available / 2), no_limit},
                .largest_range = {request.memory_budget_bytes.value_or(available), no_limit},
                .capacity = {available, no_limit},
                .most_workers = platform.exclusive ? 1 : (files - spare_files) / 2};
  if (const auto& accelerator = platform.runtime.accelerator) {
    budget.memory.device_bytes = request.device_budget_bytes.value_or(accelerator->free_bytes / 2);
    budget.capacity.device_bytes = accelerator->free_bytes;
    budget.largest_range.device_bytes =
        request.device_budget_bytes.value_or(accelerator->free_bytes);
  }
  return budget;
}

/// The variables that steer threads, kernels and allocators.
std::map<std::string, std::string> describe_environment() {
  constexpr std::array prefixes{"OMP_",
                                "KMP_",
                                "GOMP_",
                                "MKL_",
                                "OPENBLAS_",
                                "GGML_",
                                "DNNL_",
                                "ONEDNN_",
                                "ATEN_",
                                "MALLOC_",
                                "LD_PRELOAD=",
                                "GLIBC_TUNABLES=",
                                "CUBLAS",
                                "PYTORCH_JIT",
                                "TORCHINDUCTOR_CPP_",
                                "TORCHINDUCTOR_FREEZING",
                                "TORCHINDUCTOR_MAX_AUTOTUNE",
                                "PYTORCH_TENSOREXPR",
                                "PYTORCH_ALLOC_CONF=",
                                "PYTORCH_CUDA_ALLOC_CONF=",
                                "TORCH_ALLOW_TF32",
                                "TORCH_CUDNN_",
                                "NVIDIA_TF32_OVERRIDE=",
                                "CUDA_VISIBLE_DEVICES=",
                                "CUDA_LAUNCH_BLOCKING=",
                                "CUDA_MODULE_LOADING="};
  std::map<std::string, std::string> found;
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string entry = *each;
    if (std::ranges::any_of(prefixes,
                            [&](const char* start) { return entry.starts_with(start); })) {
      const std::size_t equals = entry.find('=');
      found[entry.substr(0, equals)] = entry.substr(equals + 1);
    }
  }
  return found;
}

System describe_system(const msg::RuntimeInfo& runtime) {
  const Machine machine = describe_machine();
  System system;
  system.cpu.set(machine.cpu);
  system.architecture.set(machine.architecture);
  system.cores.set(machine.cores);
  system.memory_bytes.set(machine.memory_bytes);
  system.os.set(machine.os);
  system.cpu_capability.set(runtime.cpu_capability);
  const std::string governor = cpu_attribute(*allowed_cpus().begin(), "cpufreq/scaling_governor");
  if (!governor.empty()) system.cpu_governor.set(governor);
  if (const auto& accelerator = runtime.accelerator) {
    system.accelerator.set(accelerator->name);
    system.accelerator_memory_bytes.set(accelerator->total_bytes);
    if (!accelerator->driver.empty()) system.driver.set(accelerator->driver);
  }
  if (!runtime.libtorch.empty()) system.libtorch.set(runtime.libtorch);
  if (!runtime.llama_cpp.empty()) system.llama_cpp.set(runtime.llama_cpp);
  system.blas.set(runtime.blas);
  system.shardprof.set(version());
  return system;
}

Settings describe_settings(const Platform& platform, const HostRequest& request,
                           const StoppingRule& rule) {
  Settings settings;
  settings.device.set(platform.runtime.device);
  settings.threads.set(platform.runtime.threads);
  settings.cpus.set(cpus_text(allowed_cpus()));
  settings.cpu_quota.set(cpu_quota(), "none");
  settings.warmup_passes.set(rule.warmup_passes, "auto");
  settings.iterations.set(rule.iterations, "auto");
  settings.max_time.set(rule.max_time_s, "auto");
  settings.memory_budget_bytes.set(platform.budget.memory.host_bytes);
  if (platform.runtime.accelerator)
    settings.device_memory_budget_bytes.set(platform.budget.memory.device_bytes);
  settings.spawn.set(request.spawn == Spawn::fork ? "fork" : "exec");
  settings.libraries.set(request.setup.libraries);
  settings.environment.set(describe_environment());
  if (const auto& llama = request.setup.llama_cpp) {
    settings.runtime.set(llama_cpp_name);
    settings.cache_type_k.set(llama->cache_type_k);
    settings.cache_type_v.set(llama->cache_type_v);
    settings.flash_attention.set(llama->flash_attention);
    settings.micro_batch.set(llama->micro_batch);
    if (platform.runtime.device.starts_with("RPC")) settings.rpc.set(llama->rpc_servers.at(0));
  }
  return settings;
}

msg::Setup with_threads(msg::Setup setup) {
  // LibTorch reads these itself.
  const bool is_set = !setup.llama_cpp && (!variable("OMP_NUM_THREADS").empty() ||
                                           !variable("MKL_NUM_THREADS").empty());
  if (setup.threads == 0 && !is_set) setup.threads = default_threads(allowed_cpus());
  return setup;
}

Platform find_platform(const HostRequest& request, Spawner& spawner) {
  // Not a forked one, whose memory would lack the library pages that its parent has touched.
  const std::unique_ptr<Worker> first = spawner.start_anew();
  Platform platform{first->ask(msg::DescribeRuntime{request.device})};
  first->pause();
  if (platform.runtime.accelerator && request.setup.llama_cpp) {
    platform.context_bytes = platform.runtime.accelerator->process_bytes;
  } else if (platform.runtime.accelerator) {
    measure_context(platform, request.device, spawner);
  } else if (!request.setup.llama_cpp) {
    platform.idle_worker_bytes =
        request.spawn == Spawn::exec
            ? platform.runtime.resident_bytes
            : spawner.start()->ask(msg::DescribeRuntime{request.device}).resident_bytes;
  }
  platform.budget = budget_of(platform, request);
  return platform;
}

std::optional<GpuMonitor> gpu_of(const Platform& platform) {
  try {
    return platform.runtime.accelerator ? std::optional(platform.gpu_monitor()) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // there is no NVML
  }
}

}  // namespace

std::uint64_t Platform::budgeted_context_bytes() const {
  constexpr std::uint64_t large_context_bytes = 1'000'000'000;
  if (!runtime.accelerator) return 0;
  const std::uint64_t in_use = runtime.accelerator->total_bytes - runtime.accelerator->free_bytes;
  return context_bytes.value_or(std::min(in_use, large_context_bytes));
}

GpuMonitor Platform::gpu_monitor() const {
  const auto index =
      parse_integer(runtime.device.substr(runtime.device.find_last_not_of("0123456789") + 1));
  return {runtime.accelerator.value().bus_id, static_cast<unsigned>(index.value_or(0))};
}

Results ProfileHost::describe(const StoppingRule& rule, const Labels& labels) const {
  Results results{.system = describe_system(platform_.runtime),
                  .settings = describe_settings(platform_, request_, rule),
                  .runtime = {platform_.runtime.resident_bytes, platform_.context_bytes}};
  for (const auto& [key, value] : labels)
    results.labels.set(valid_utf8(key), yaml::text(valid_utf8(value)));
  return results;
}

ProfileHost::ProfileHost(const HostRequest& request, Console& console,
                         const std::function<void()>& while_waiting)
    : request_(request),
      console_(console),
      spawner_({.spawn = request.spawn,
                .setup = with_threads(request.setup),
                .wait_policy = {std::chrono::duration<double>(request.timeout_s),
                                [this, while_waiting] {
                                  if (recorder_ != nullptr) recorder_->save_if_overdue();
                                  while_waiting();
                                }},
                .warn = warnings_to(console)}),
      platform_(find_platform(request, spawner_)) {}

void ProfileHost::take_on(const LayerFolder& model) {
  if (!spawner_.run_in(model.python())) return;
  if (console_.style().terminal) console_.set_status("starting the model's Python");
  platform_ = find_platform(request_, spawner_);
}

ProcessExecutor ProfileHost::executor_for(const LayerFolder& model, SweepLog& log) {
  take_on(model);
  compile_layers(model, platform_.runtime.device, spawner_);
  return {spawner_, model, platform_.runtime.device, platform_.budgeted_context_bytes(), log};
}

std::unique_ptr<Executor> ProfileHost::sweep_executor(const LayerFolder& model,
                                                      const std::vector<Job>& jobs,
                                                      const SweepSettings& settings,
                                                      SweepLog& log) {
  if (!model.manifest.gguf) return std::make_unique<ProcessExecutor>(executor_for(model, log));
  return joint_executor(spawner_, model, platform_.runtime.device, jobs, settings, log);
}

LayerClasses ProfileHost::find_classes(const ProfileSetup& setup) {
  SweepLog log(false);
  ProcessExecutor executor = executor_for(setup.model, log);
  return shardprof::find_classes(setup, executor);
}

ProfileHost::Outcome ProfileHost::sweep(std::vector<Job>& jobs, SweepSettings settings,
                                        const ProfileSetup& setup, SweepLog& log,
                                        Recorder::Hooks hooks, Progress::Lines lines) {
  settings.cache_bytes = device_cache_bytes(describe(settings.rule, {}).is_accelerated());
  const std::unique_ptr<Executor> executor = sweep_executor(setup.model, jobs, settings, log);
  const StoppingRule& rule = settings.rule;
  hooks.make_row = [&](const Job& job, bool /*as_layer*/) {
    return row_of(job, setup.model, rule, platform_.idle_worker_bytes);
  };
  Recorder recorder(jobs, rule, std::move(hooks), lines, console_);
  const DisturbanceWatch watch(allowed_cpus(), spawner_.parents());
  const std::optional<GpuMonitor> gpu = gpu_of(platform_);
  const std::optional<double> hot_s = gpu ? gpu->seconds_too_hot() : std::nullopt;
  recorder.record([&] {
    recorder_ = &recorder;
    try {
      run_sweep(jobs, setup.model.manifest.gguf ? no_inputs(setup.model) : setup.inputs, settings,
                *executor, recorder);
    } catch (...) {
      recorder_ = nullptr;
      throw;
    }
    recorder_ = nullptr;
  });
  Outcome outcome{recorder.failures(), watch.warnings(spawner_.parents(), platform_.runtime.threads,
                                                      "measure again with --force")};
  if (gpu && (gpu->is_too_hot() || (hot_s && gpu->seconds_too_hot() > hot_s))) {
    outcome.disturbances.emplace_back(
        "the GPU lowered its frequency because it was hot. Unless it does so in service too, cool "
        "it and measure again with --force");
  }
  return outcome;
}

}  // namespace shardprof
