#include "orchestrator/doctor/checks.hpp"

#include <chrono>
#include <fmt/format.h>
#include <unistd.h>

#include "common/hasher.hpp"
#include "orchestrator/base/disturbances.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/base/machine.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/cache.hpp"
#include "orchestrator/model/exporter.hpp"
#include "orchestrator/process/child.hpp"
#include "orchestrator/process/llama_cpp.hpp"
#include "orchestrator/process/programs.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/results/results.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

using Status = Finding::Status;

/// `describe` says what works, or throws what does not.
Finding check(const std::string& topic, Status if_it_throws,
              const std::function<std::string()>& describe) {
  try {
    return {topic, Status::ok, describe()};
  } catch (const UsageError&) {
    throw;
  } catch (const Error& error) {
    return {topic, if_it_throws, error.what()};
  } catch (const fs::filesystem_error& error) {
    return {topic, if_it_throws,
            fmt::format("cannot use {}: {}", error.path1().string(), error.code().message())};
  }
}

std::string describe_worker(Spawner& spawner) {
  const msg::RuntimeInfo runtime = spawner.start()->ask(msg::DescribeRuntime{"cpu"});
  return fmt::format("LibTorch {} with {} kernels; {}", runtime.libtorch, runtime.cpu_capability,
                     runtime.blas);
}

std::string describe_llama_cpp() {
  fs::path folder;
  try {
    folder = llama_cpp_folder();
  } catch (const Error&) {
    if (!variable(llama_cpp_variable).empty()) throw;
    return "none, so GGUF files cannot be profiled; --llama-cpp names one";
  }
  const msg::RuntimeInfo runtime =
      Spawner({.setup = {.llama_cpp = LlamaSettings{}}}).start()->ask(msg::DescribeRuntime{"cpu"});
  return fmt::format("{} in {}, with kernels for {}", runtime.llama_cpp, folder.string(),
                     runtime.cpu_capability);
}

std::string describe_cpu() {
  const Cpus cpus = allowed_cpus();
  const std::optional<double> quota = cpu_quota();
  return fmt::format("{}; {} on CPUs {}{}; {} available", describe_machine().cpu,
                     counted(default_threads(cpus), "thread"), cpus_text(cpus),
                     quota ? fmt::format(" with a quota of {:g}", *quota) : "",
                     format_bytes(static_cast<double>(available_memory_bytes())));
}

/// Adds a finding for the device, and for the others of its kind unless it has a number.
void check_devices(const std::string& device, Status if_absent, Spawner& spawner,
                   std::vector<Finding>& findings) {
  const bool has_number = device.find(':') != std::string::npos;
  int count = 1;
  for (int number = 0; number < count; ++number) {
    const std::string name = number == 0 ? device : fmt::format("{}:{}", device, number);
    findings.push_back(check(name, number == 0 ? if_absent : Status::warning, [&] {
      const auto found = spawner.start()->ask(msg::DescribeRuntime{name}).accelerator.value();
      if (!has_number) count = found.count;
      return fmt::format("{}; {} of {} free{}", found.name,
                         format_bytes(static_cast<double>(found.free_bytes)),
                         format_bytes(static_cast<double>(found.total_bytes)),
                         found.driver.empty() ? "" : "; driver for " + found.driver);
    }));
  }
}

std::string python_packages() {
  constexpr const char* script = R"(
from importlib.metadata import distributions
found = {one.name: one.version for one in distributions()}
names = "torch", "transformers", "timm", "torchvision"
print(", ".join(f"{name} {found[name]}" if name in found else f"no {name}" for name in names))
)";
  return output_of({python_program(), {"-c", script}});
}

fs::path scratch_path(const fs::path& folder) {
  return folder / fmt::format("shardprof-doctor-{}", ::getpid());
}

/// The worker loads what is exported, as a file from a newer PyTorch may be beyond it.
std::string try_exporter(Spawner* spawner) {
  const StagingFolder scratch = StagingFolder::temporary();
  const fs::path model = scratch.path() / "model.pt";
  export_model({.source = "torch.nn:PReLU", .shapes = {parse_shape("4")}}, model, {});
  if (spawner != nullptr) spawner->start()->ask(msg::FindDtype{model});
  return find_program(python_program()) + " with " + python_packages();
}

std::string describe_cache() {
  const StagingFolder scratch(scratch_path(cache_folder()));
  return fmt::format("{}; {} free", cache_folder().string(),
                     format_bytes(static_cast<double>(fs::space(cache_folder()).available)));
}

/// Like a layer, a pass computes on more than the nearest caches hold.
std::vector<double> time_passes() {
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t least_passes = 20;
  constexpr int hashes_per_pass = 8;
  const std::string weights(16'000'000, 'w');
  std::vector<double> passes_s;
  const auto end = Clock::now() + std::chrono::seconds(1);
  while (passes_s.size() < least_passes || Clock::now() < end) {
    throw_if_interrupted();
    const auto start = Clock::now();
    for (int i = 0; i < hashes_per_pass; ++i) hash_of(weights);
    passes_s.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  return passes_s;
}

/// Times a fixed piece of work for about a second, and watches what else the machine does.
std::vector<Finding> check_noise() {
  const Cpus cpus = allowed_cpus();
  const DisturbanceWatch watch(cpus, {::getpid()});
  std::vector<Finding> findings{judge_passes(time_passes())};
  std::vector<std::string> warnings =
      watch.warnings({::getpid()}, default_threads(cpus), "check again");
  if (const auto warning = scaling_warning(cpus)) warnings.push_back(*warning);
  for (std::string& warning : warnings) {
    findings.push_back({"noise", Finding::Status::warning, std::move(warning)});
  }
  return findings;
}

std::string describe_fleet() { return output_of(fleet_launch({"--version"})); }

}  // namespace

std::vector<Finding> check_installation(const std::string& device,
                                        const std::vector<std::string>& libraries) {
  constexpr std::chrono::minutes timeout{2};
  Spawner spawner(
      {.spawn = Spawn::fork, .setup = {.libraries = libraries}, .wait_policy = {timeout}});
  std::vector<Finding> findings{
      check("worker", Status::failed, [&] { return describe_worker(spawner); }),
      check("cpu", Status::failed, describe_cpu)};
  const bool has_worker = findings.front().status == Status::ok;
  if (has_worker && device.empty()) {
    // Only on a machine with NVIDIA's driver is a GPU expected to work.
    const bool has_driver = fs::exists("/proc/driver/nvidia") || fs::exists("/dev/nvidiactl");
    if (has_driver) check_devices("cuda", Status::warning, spawner, findings);
    if (!has_driver) findings.push_back({"cuda", Status::ok, "none; there is no NVIDIA driver"});
  } else if (has_worker && device_kind(device) != "cpu") {
    check_devices(device, Status::failed, spawner, findings);
  }
  findings.push_back(check("exporter", Status::warning,
                           [&] { return try_exporter(has_worker ? &spawner : nullptr); }));
  findings.push_back(check(llama_cpp_name, Status::warning, describe_llama_cpp));
  findings.push_back(check("cache", Status::warning, describe_cache));
  findings.push_back(check("fleet", Status::warning, describe_fleet));
  std::ranges::move(check_noise(), std::back_inserter(findings));
  return findings;
}

Finding judge_passes(const std::vector<double>& passes_s) {
  constexpr double harmless_share = 0.1;
  const Summary summary = summarise(passes_s);
  const double share = summary.p90 / summary.min - 1;
  const std::string text = fmt::format(
      "one in ten equal passes took {:.0f}% longer than the fastest, or more", 100 * share);
  if (share <= harmless_share) return {"noise", Finding::Status::ok, text};
  return {"noise", Finding::Status::warning,
          text + "; stop other work, or give profile a longer --max-time"};
}

bool has_failed(const std::vector<Finding>& findings) {
  return std::ranges::count(findings, Status::failed, &Finding::status) > 0;
}

std::string findings_table(const std::vector<Finding>& findings, const Style& style) {
  Table table({{"check"}, {"status"}, {"found"}});
  for (const Finding& one : findings) table.add({one.topic, one.status_word(), one.text});
  return table.render(style);
}

std::string findings_json(const std::vector<Finding>& findings) {
  Json checks = Json::array();
  for (const Finding& one : findings)
    checks.push_back({{"check", one.topic}, {"status", one.status_word()}, {"found", one.text}});
  return json_text({{"checks", checks}});
}

}  // namespace shardprof
