#include "worker/measure/passes.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/ones.h>
#include <algorithm>
#include <c10/core/GradMode.h>

#include "worker/device/host_memory.hpp"
#include "worker/device/threads.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

/// A pass that starts in a process just woken takes up to 0.1 ms more. Above this length that is
/// lost in the noise.
constexpr double short_pass_s = 0.003;
/// Several layers stand for a stage, which may find its weights in the cache from its last pass.
/// Fetching a whole cache's worth takes a few milliseconds.
constexpr double short_stage_s = 0.05;

/// Fewer weights are fetched in a microsecond or two wherever they are.
constexpr std::uint64_t least_twin_bytes = 16'000;
/// A short pass cannot read more, so it only looks up a few rows, as an embedding does.
constexpr std::uint64_t most_twin_bytes = 64'000'000;

/// Branch predictors and clocks need more than one pass of a few microseconds.
constexpr double enough_s = 0.0002;
constexpr int most_passes = 8;

}  // namespace

std::unique_ptr<Shard> load_onto(Device& device, const Runtime& runtime,
                                 const std::vector<msg::LayerFile>& files) {
  const c10::NoGradGuard no_autograd;
  std::unique_ptr<Shard> shard = runtime.load(files);
  shard->move_to(device.id());
  device.synchronize();
  device.empty_cache();
  return shard;
}

PassResult timed_pass(Shard& shard, Device& device, const c10::IValue& input, const Clock& now) {
  const c10::NoGradGuard no_autograd;
  std::chrono::steady_clock::duration total{};
  const auto timed = [&](double& seconds, const auto& step) {
    const auto start = now();
    c10::IValue value = step();
    device.synchronize();
    const auto taken = now() - start;
    total += taken;
    seconds = std::chrono::duration<double>(taken).count();
    return value;
  };
  PassResult result;
  PassParts parts;
  if (KvCache* cache = shard.cache()) cache->rewind();
  device.synchronize();
  const c10::IValue there = timed(parts.copy_in_s, [&] { return device.copy_in(input); });
  device.reset_peak();
  result.bytes_before = device.memory().allocated;
  const c10::IValue output = timed(parts.compute_s, [&] { return shard.forward(there); });
  result.memory = device.memory();
  const double entry_s = std::min(shard.take_entry_s(), parts.compute_s);
  parts.compute_s -= entry_s;
  result.output = timed(parts.copy_out_s, [&] { return device.copy_out(output); });
  result.leaves_on_host = std::ranges::any_of(tensors_in(output), [](const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.dim() > 0;
  });
  result.time = device.id().is_cpu()
                    ? PassTime{parts.compute_s}
                    : PassTime{std::chrono::duration<double>(total).count() - entry_s, parts};
  result.time.entry_s = entry_s;
  return result;
}

PassResult steady_pass(Shard& shard, Device& device, const std::function<c10::IValue()>& input,
                       const Clock& now) {
  // A pass that needs less memory may be one that mostly fetches weights, and its repeat would find
  // them in the cache.
  constexpr std::uint64_t least_faults = 256;
  // A fault takes about this long, and ten times as long in some virtual machines.
  constexpr double fault_s = 1e-6;
  constexpr double most_share = 0.02;
  if (!device.id().is_cpu() || shard.keeps_usual_allocator())
    return timed_pass(shard, device, input(), now);
  const auto pass_and_faults = [&] {
    const c10::IValue value = input();
    const std::uint64_t before = page_faults();
    PassResult result = timed_pass(shard, device, value, now);
    return std::pair(std::move(result), page_faults() - before);
  };
  auto [first, faults] = pass_and_faults();
  // The last question can take milliseconds, and so must not come between a lead-in and its pass.
  if (faults < least_faults ||
      static_cast<double>(faults) * fault_s < most_share * first.time.total_s ||
      shard.has_side_effects())
    return std::move(first);
  first.output = {};
  auto [repeat, faults_again] = pass_and_faults();
  if (2 * faults_again > faults) repeat.time = first.time;
  repeat.is_repeat = true;
  return std::move(repeat);
}

std::optional<QueuedTime> queued_pass(Shard& shard, Shard* before, Device& device,
                                      const std::function<c10::IValue()>& input, double compute_s) {
  // Queuing two passes takes no longer than running them, unless the system holds this process up.
  constexpr double margin = 4;
  constexpr double outlier_s = 0.02;
  const c10::NoGradGuard no_autograd;
  const c10::IValue first = before != nullptr ? device.copy_in(input()) : c10::IValue();
  const c10::IValue second = device.copy_in(input());
  const auto lead_in = [&] {
    if (before == nullptr) return;
    before->forward(first);
    before->take_entry_s();
  };
  // It would find its cache one token further on.
  if (before == &shard && shard.cache() != nullptr && shard.cache()->grows()) before = nullptr;
  for (Shard* one : {before, &shard}) {
    if (one != nullptr && one->cache() != nullptr) one->cache()->rewind();
  }
  std::optional<QueuedTime> time =
      device.time_queued(lead_in, [&] { shard.forward(second); }, outlier_s + margin * compute_s);
  const double entry_s = shard.take_entry_s();
  if (time) time->launch_s -= std::min(entry_s, time->launch_s);
  return time;
}

double time_reference() {
  constexpr std::int64_t side = 256;
  constexpr std::chrono::milliseconds enough(20);
  const at::Tensor matrix = at::ones({side, side}, at::kFloat);
  wake_threads_apart();
  at::Tensor product = matrix.mm(matrix);
  const auto start = std::chrono::steady_clock::now();
  for (int count = 1;; ++count) {
    at::mm_out(product, matrix, matrix);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    if (taken >= enough) return taken.count() / count;
  }
}

Evictor::Evictor(const msg::Evict& request)
    : device_(open_device(request.device)),
      weights_(at::empty({static_cast<std::int64_t>(request.bytes / sizeof(float))}, device_->id())
                   .fill_(1)) {}

void Evictor::run() {
  wake_threads_apart();
  weights_.sum();
  device_->synchronize();
}

LeadIn::LeadIn(const Runtime& runtime, msg::Load request, Shard& shard, Device& device,
               PassInputs& inputs)
    : runtime_(runtime),
      request_(std::move(request)),
      shard_(shard),
      device_(device),
      inputs_(inputs) {}

namespace {

/// A twin is there to run the code, for which it needs no tokens from before.
Workload without_past(Workload workload) {
  workload.context = workload.tokens;
  return workload;
}

}  // namespace

Shard* LeadIn::runner_for(const Workload& workload) {
  if (twin_) PassInputs::seek(*twin_, without_past(workload));
  return runner_.value_or(nullptr);
}

void LeadIn::wake() {
  wake_threads_apart();
  if (device_.can_time_queued()) {
    // The device changes over from the previous worker's context with the first kernel.
    at::empty({1}, device_.id()).fill_(1);
  }
}

int LeadIn::run(const Workload& workload, double shortest_pass_s) {
  wake();
  if (shortest_pass_s >= (request_.files.size() > 1 ? short_stage_s : short_pass_s)) return 0;
  if (!runner_) runner_ = choose_runner();
  Shard* runner = runner_for(workload);
  if (runner == nullptr) return 0;
  double spent_s = 0;
  int passes = 0;
  for (; passes < most_passes && spent_s < enough_s; ++passes) {
    spent_s += timed_pass(*runner, device_, inputs_.next(workload)).time.total_s;
  }
  return passes;
}

Shard* LeadIn::choose_runner() {
  if (shard_.has_side_effects()) return nullptr;
  const std::uint64_t weights = shard_.weights_bytes();
  if (!request_.has_neighbours || weights < least_twin_bytes || weights > most_twin_bytes) {
    return &shard_;
  }
  const std::uint64_t before = device_.memory().allocated;
  beside_freed_memory([&] {
    twin_ = runtime_.load(request_.files);
    twin_->move_to(device_.id());
    if (KvCache* cache = twin_->cache())
      cache->reserve(c10::fmap(request_.workloads, without_past), device_.id());
  });
  twin_bytes_ = device_.memory().allocated - before;
  return twin_.get();
}

}  // namespace shardprof
