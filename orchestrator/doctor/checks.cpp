#include "orchestrator/doctor/checks.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "orchestrator/doctor/noise.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/staging_folder.hpp"
#include "orchestrator/model/cache.hpp"
#include "orchestrator/model/exporter.hpp"
#include "orchestrator/process/programs.hpp"
#include "orchestrator/process/run_program.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/results/results.hpp"
#include "orchestrator/system/cpus.hpp"
#include "orchestrator/system/installation.hpp"
#include "orchestrator/system/machine.hpp"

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
  const msg::Runtime runtime = spawner.start()->ask(msg::DescribeRuntime{"cpu"});
  return fmt::format("LibTorch {} with {} kernels; {}", runtime.libtorch, runtime.cpu_capability,
                     runtime.blas);
}

std::string describe_cpu() {
  const Cpus cpus = allowed_cpus();
  const std::optional<double> quota = cpu_quota();
  return fmt::format("{}; {} on CPUs {}{}; {} available", describe_machine().text_or("cpu", ""),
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
  const StagingFolder scratch(scratch_path(fs::temp_directory_path()));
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

std::string describe_fleet() { return output_of(fleet_launch({"--version"})); }

}  // namespace

std::vector<Finding> check_installation(const std::string& device,
                                        const std::vector<std::string>& libraries) {
  constexpr std::chrono::minutes patience{2};
  Spawner spawner(
      {.spawn = Spawn::fork, .setup = {.libraries = libraries}, .patience = {patience}});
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
  findings.push_back(check("cache", Status::warning, describe_cache));
  findings.push_back(check("fleet", Status::warning, describe_fleet));
  std::ranges::move(check_noise(), std::back_inserter(findings));
  return findings;
}

}  // namespace shardprof
