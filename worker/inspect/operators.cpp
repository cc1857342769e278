#include "worker/inspect/operators.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <fstream>
#include <map>

#include "common/error.hpp"
#include "common/unique_fd.hpp"
#include "worker/cuda_driver.hpp"
#include "worker/inspect/flops.hpp"
#include "worker/inspect/module_marks.hpp"

namespace shardprof {
namespace {

namespace profiler = torch::autograd::profiler;
using torch::profiler::impl::ActivityType;

constexpr const char* step_name = "shardprof step";

/// Kineto logs each start and stop, whatever its level, and tells of failures only there too.
class KinetoLog {
 public:
  template <typename Step>
  auto during(const Step& step) const {
    const UniqueFd kept(::dup(STDERR_FILENO));
    ::dup2(file_.get(), STDERR_FILENO);
    const auto restore = c10::make_scope_exit([&] { ::dup2(kept.get(), STDERR_FILENO); });
    return step();
  }

  /// Empty if it has made none.
  std::string complaint() const {
    std::ifstream lines("/proc/self/fd/" + std::to_string(file_.get()));
    for (std::string line; std::getline(lines, line);) {
      if (const auto at = line.find("CUPTI_ERROR"); at != std::string::npos) return line.substr(at);
    }
    return "";
  }

 private:
  UniqueFd file_{::memfd_create("kineto", MFD_CLOEXEC)};
};

void start_profiler(c10::Device device) {
  torch::profiler::impl::ProfilerConfig config(torch::profiler::impl::ProfilerState::KINETO,
                                               /*report_input_shapes=*/true);
  config.experimental_config.capture_overload_names = true;
  std::set activities{ActivityType::CPU};
  if (device.is_cuda()) activities.insert(ActivityType::CUDA);
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
}

/// Without this the operators would seem to take no time on the GPU.
void check_kernels_were_seen(const profiler::ProfilerResult& result, const KinetoLog& log) {
  const auto is_kernel = [](const profiler::KinetoEvent& seen) {
    return seen.deviceType() == c10::DeviceType::CUDA;
  };
  if (std::ranges::any_of(result.events(), is_kernel)) return;
  const std::string complaint = log.complaint();
  throw Error("CUPTI recorded no kernel" + (complaint.empty() ? "" : " (" + complaint + ")") +
              "; stop any other profiler, and check that this user and this container may profile "
              "the GPU");
}

/// For a call from TorchScript the profiler records the interpreter's whole stack, on top of which
/// lie the arguments.
template <typename Item>
c10::ArrayRef<Item> own_arguments(const profiler::KinetoEvent& seen, c10::ArrayRef<Item> recorded) {
  const auto op = c10::Dispatcher::singleton().findSchema({seen.name(), seen.overload_name()});
  const std::size_t count = op ? op->schema().arguments().size() : recorded.size();
  return recorded.slice(recorded.size() - std::min(count, recorded.size()));
}

OpEvent event_of(const profiler::KinetoEvent& seen) {
  const bool on_device = seen.deviceType() != c10::DeviceType::CPU;
  // Calls of the device's runtime link to their operator too, and have ids of another kind.
  const std::uint64_t own_id = seen.linkedCorrelationId() == 0 ? seen.correlationId() : 0;
  const c10::ArrayRef<Shape> shapes = own_arguments(seen, seen.shapes());
  OpEvent event{
      .name = seen.name(),
      .start_ns = static_cast<std::int64_t>(seen.startNs()),
      .duration_ns = static_cast<std::int64_t>(seen.durationNs()),
      .thread = static_cast<std::uint64_t>(seen.deviceResourceId()),
      .on_device = on_device,
      .link = on_device ? seen.linkedCorrelationId() : own_id,
      .flops = count_flops(seen.name(), shapes, own_arguments(seen, seen.concreteInputs()))};
  std::ranges::copy_if(shapes, std::back_inserter(event.input_shapes),
                       [](const Shape& shape) { return !shape.empty(); });
  return event;
}

/// Its start and end.
std::pair<std::uint64_t, std::uint64_t> median_step(
    const std::vector<profiler::KinetoEvent>& events) {
  std::multimap<std::uint64_t, std::uint64_t> starts;  // by length
  for (const profiler::KinetoEvent& seen : events) {
    if (seen.deviceType() != c10::DeviceType::CPU || seen.name() != step_name) continue;
    starts.emplace(seen.durationNs(), seen.startNs());
  }
  TORCH_CHECK(!starts.empty(), "LibTorch's profiler recorded nothing");
  const auto [length, start] = *std::next(starts.begin(), std::ssize(starts) / 2);
  return {start, start + length};
}

}  // namespace

std::vector<OpEvent> record_operators(c10::Device device,
                                      const std::function<void(const Record&)>& passes) {
  const KinetoLog log;
  log.during([&] { start_profiler(device); });
  if (device.is_cuda()) at::ones({1}, device).cpu();  // a kernel to see, as a layer may have none
  // If it throws, this worker is ended.
  passes([](const std::function<void()>& step) {
    RECORD_USER_SCOPE(step_name);
    step();
  });
  const std::unique_ptr<profiler::ProfilerResult> result = log.during(profiler::disableProfiler);
  if (device.is_cuda() || backend_has_cuda_driver()) check_kernels_were_seen(*result, log);

  const auto [start, end] = median_step(result->events());
  std::vector<OpEvent> all;
  for (const profiler::KinetoEvent& seen : result->events()) {
    if (seen.startNs() < start || seen.startNs() > end || seen.name() == step_name) continue;
    if (seen.scope() == static_cast<std::uint8_t>(at::RecordScope::TORCHSCRIPT_FUNCTION)) continue;
    if (!seen.isAsync() && !seen.name().starts_with('[')) all.push_back(event_of(seen));
  }
  std::ranges::stable_sort(all, {}, &OpEvent::start_ns);
  std::vector<OpEvent> events;
  std::string module;
  for (OpEvent& event : all) {
    if (!event.name.starts_with(mark_prefix)) {
      event.module = event.on_device ? "" : module;
      events.push_back(std::move(event));
    } else if (!event.on_device) {
      module = event.name.substr(mark_prefix.size());
    }
  }
  return events;
}

}  // namespace shardprof
