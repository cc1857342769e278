#include "worker/measure/inspect.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/ones.h>
#include <c10/core/Device.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>
#include <fstream>
#include <functional>
#include <map>
#include <set>
#include <sys/mman.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include "common/error.hpp"
#include "common/measurements.hpp"
#include "common/os.hpp"
#include "common/tensors.hpp"
#include "worker/device/cuda_driver.hpp"
#include "worker/device/device.hpp"
#include "worker/device/host_memory.hpp"
#include "worker/measure/passes.hpp"
#include "worker/tensors/bundle_io.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

std::int64_t elements(const Shape& shape) { return c10::multiply_integers(shape); }

std::int64_t product_steps(const Shape& left, const Shape& right) {
  return elements(left) * (right.size() > 1 ? right.back() : 1);
}

/// Of (input, weight, bias, stride, padding, dilation, transposed, ...).
std::int64_t convolution_steps(c10::ArrayRef<Shape> shapes, c10::ArrayRef<c10::IValue> values) {
  constexpr std::size_t transposed = 6;
  const Shape& input = shapes[0];
  const Shape& weight = shapes[1];
  if (values.size() <= transposed || !values[transposed].isBool() ||
      input.size() != weight.size()) {
    return 0;
  }
  // The whole weight is applied at each place of the output, or if transposed of the input.
  std::int64_t places = input[0];
  for (std::size_t dim = 2; dim < input.size(); ++dim) {
    const auto setting = [&](std::size_t argument) -> std::int64_t {
      const c10::ArrayRef<c10::IValue> list = values[argument].toListRef();
      return list.at(std::min(dim - 2, list.size() - 1)).toInt();
    };
    const std::int64_t span = setting(5) * (weight[dim] - 1) + 1;
    places *= values[transposed].toBool() ? input[dim]
                                          : (input[dim] + 2 * setting(4) - span) / setting(3) + 1;
  }
  return places * elements(weight);
}

/// Masked places count too.
std::int64_t attention_steps(const Shape& query, const Shape& key, const Shape& value) {
  if (query.size() < 2 || key.size() < 2 || value.empty() || query.back() == 0) return 0;
  return elements(query) / query.back() * key[key.size() - 2] * (query.back() + value.back());
}

/// Two for each multiply-add of a matrix product, a convolution or a fused attention; 0 for other
/// operators, and for those that only call one of these. `shapes` and `values` have one entry per
/// argument. The profiler's own count misses attention, and the convolution that tracing records.
std::uint64_t count_flops(const std::string& name, c10::ArrayRef<Shape> shapes,
                          c10::ArrayRef<c10::IValue> values) {
  static const std::map<std::string, std::size_t> first_factor{
      {"aten::mm", 0},     {"aten::bmm", 0},   {"aten::mv", 0},
      {"aten::dot", 0},    {"aten::addmm", 1}, {"aten::baddbmm", 1},
      {"aten::addbmm", 1}, {"aten::addmv", 1}, {"aten::_addmm_activation", 1}};
  std::int64_t steps = 0;
  const std::string out_of_place = name.substr(0, name.find_last_not_of('_') + 1);
  if (const auto at = first_factor.find(out_of_place); at != first_factor.end()) {
    if (shapes.size() > at->second + 1) {
      steps = product_steps(shapes[at->second], shapes[at->second + 1]);
    }
  } else if (name == "aten::_convolution" && shapes.size() > 2) {
    steps = convolution_steps(shapes, values);
  } else if (name.starts_with("aten::_scaled_dot_product_") && !name.ends_with("_math") &&
             shapes.size() > 2) {
    steps = attention_steps(shapes[0], shapes[1], shapes[2]);
  }
  return 2 * static_cast<std::uint64_t>(steps);
}

/// Runs a step that is to be recorded.
using Record = std::function<void(const std::function<void()>&)>;

namespace profiler = torch::autograd::profiler;
using torch::profiler::impl::ActivityType;

constexpr const char* step_name = "shardprof step";

/// Kineto logs each start and stop, whatever its level, and tells of failures only there too.
class KinetoLog {
 public:
  template <typename Work>
  auto during(const Work& step) const {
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

/// Runs `passes` under LibTorch's profiler, and returns what that saw in the recorded step of
/// median length: in order, without the calls of TorchScript's own functions, and each event with
/// the module of the last mark before it.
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

/// Follows which tensors come and go from phase to phase. It keeps none of them alive.
class TensorTracker {
 public:
  explicit TensorTracker(const Device& device) : device_(device) {}

  /// Views of one storage count once, at its size.
  void add_phase(const std::string& name, const std::vector<at::Tensor>& reachable) {
    TensorPhase phase{.name = name, .allocated_bytes = host_allocated_bytes()};
    if (!device_.id().is_cpu()) phase.device_allocated_bytes = device_.memory().allocated;
    Counts counts;
    std::set<const void*> seen;
    for (const at::Tensor& tensor : reachable) {
      const bool has_storage = tensor.has_storage();
      const void* identity = tensor.unsafeGetTensorImpl();
      if (has_storage) identity = tensor.storage().unsafeGetStorageImpl();
      if (!seen.insert(identity).second) continue;
      const TensorInfo info = describe(tensor);
      const std::uint64_t bytes = has_storage ? tensor.storage().nbytes() : info.bytes;
      ++counts[{bytes, info.sizes, info.dtype, tensor.device().str()}];
      phase.reachable_bytes += bytes;
    }
    phase.added = largest_surplus(counts, latest_);
    phase.removed = largest_surplus(latest_, counts);
    latest_ = std::move(counts);
    phases_.push_back(std::move(phase));
  }

  const std::vector<TensorPhase>& phases() const { return phases_; }

 private:
  /// By bytes, shape, type and device.
  using Counts =
      std::map<std::tuple<std::uint64_t, Shape, std::string, std::string>, std::uint64_t>;

  static std::vector<TensorGroup> largest_surplus(const Counts& counts, const Counts& others) {
    constexpr std::size_t most_listed = 10;
    std::vector<TensorGroup> groups;
    for (const auto& [kind, count] : counts) {
      const std::uint64_t before = others.contains(kind) ? others.at(kind) : 0;
      const auto& [bytes, shape, dtype, device] = kind;
      if (count > before) groups.push_back({bytes, shape, dtype, device, count - before});
    }
    std::ranges::stable_sort(groups, std::greater(),
                             [](const TensorGroup& group) { return group.bytes * group.count; });
    groups.resize(std::min(groups.size(), most_listed));
    return groups;
  }

  const Device& device_;
  Counts latest_;
  std::vector<TensorPhase> phases_;
};

/// The compiler has optimised the code by then.
constexpr int warmup_passes = 3;
constexpr int recorded_passes = 3;

std::vector<TensorPhase> track_tensors(const Runtime& runtime, const msg::Load& load,
                                       Device& device, PassInputs& inputs) {
  TensorTracker tracker(device);
  const std::vector<at::Tensor> given = tensors_in(inputs.reader().fresh_value());
  const Workload& workload = load.workloads.at(0);
  const auto add_phase = [&](const char* name, std::vector<at::Tensor> held) {
    held.insert(held.end(), given.begin(), given.end());
    tracker.add_phase(name, held);
  };
  add_phase("before_load", {});
  {
    const std::unique_ptr<Shard> shard = load_onto(device, runtime, load.files);
    add_phase("after_load", shard->tensors());
    inputs.prepare(*shard, device, {workload});
    PassInputs::seek(*shard, workload);
    c10::IValue output;
    for (int i = 0; i < warmup_passes; ++i) {
      output = timed_pass(*shard, device, inputs.next(workload)).output;
    }
    std::vector<at::Tensor> held = shard->tensors();
    std::ranges::copy(tensors_in(output), std::back_inserter(held));
    if (const KvCache* cache = shard->cache())
      std::ranges::copy(cache->tensors(), std::back_inserter(held));
    add_phase("after_passes", std::move(held));
  }
  add_phase("after_release", {});
  return tracker.phases();
}

/// Of the pass whose length is the median.
std::vector<OpEvent> typical_operators(const Runtime& runtime, const msg::Load& load,
                                       Device& device, PassInputs& inputs) {
  const std::unique_ptr<Shard> shard = runtime.load(load.files);
  shard->mark_modules();
  shard->move_to(device.id());
  keep_freed_memory();
  const Workload& workload = load.workloads.at(0);
  inputs.prepare(*shard, device, {workload});
  PassInputs::seek(*shard, workload);
  // The warm-up is under the profiler too, whose own allocations would otherwise take the memory
  // that the first recorded pass expects to reuse.
  return record_operators(device.id(), [&](const Record& record) {
    for (int i = 0; i < warmup_passes + recorded_passes; ++i) {
      const c10::IValue input = device.copy_in(inputs.next(workload));
      if (KvCache* cache = shard->cache()) cache->rewind();
      device.synchronize();
      const auto pass = [&] {
        shard->forward(input);
        device.synchronize();
      };
      if (i < warmup_passes) {
        pass();
      } else {
        record(pass);
      }
    }
  });
}

}  // namespace

msg::Inspected inspect(const Runtime& runtime, const msg::Inspect& request, Segment inputs) {
  const c10::NoGradGuard no_autograd;
  PassInputs reader({request.load.inputs, std::move(inputs)});
  const std::unique_ptr<Device> device = open_device(request.load.device);
  msg::Inspected reply;
  if (request.tensors) reply.tensors = track_tensors(runtime, request.load, *device, reader);
  if (request.operators) reply.events = typical_operators(runtime, request.load, *device, reader);
  return reply;
}

}  // namespace shardprof
