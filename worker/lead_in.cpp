#include "worker/lead_in.hpp"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

#include "worker/timed_pass.hpp"

namespace shardprof {
namespace {

/// A pass that starts in a process just woken takes up to 0.1 ms more. Above this length that is
/// lost in the noise.
constexpr double short_pass_s = 0.003;

/// Fewer weights are fetched in a microsecond or two wherever they are.
constexpr std::uint64_t least_twin_bytes = 16'000;
/// A short pass cannot read more, so it only looks up a few rows, as an embedding does.
constexpr std::uint64_t most_twin_bytes = 64'000'000;

/// Branch predictors and clocks need more than one pass of a few microseconds.
constexpr double enough_s = 0.0002;
constexpr int most_passes = 8;

}  // namespace

LeadIn::LeadIn(msg::Load request, Shard& shard, Device& device, BundleReader& inputs)
    : request_(std::move(request)), shard_(shard), device_(device), inputs_(inputs) {}

int LeadIn::run(double shortest_pass_s) {
  if (!work_for_threads_.defined()) {
    work_for_threads_ = at::empty({at::get_num_threads() * at::internal::GRAIN_SIZE}, at::kByte);
  }
  work_for_threads_.fill_(1);
  if (device_.can_time_queued()) {
    // The device changes over from the previous worker's context with the first kernel.
    at::empty({1}, device_.id()).fill_(1);
  }
  if (shortest_pass_s >= short_pass_s) return 0;
  if (!runner_) runner_ = choose_runner();
  if (*runner_ == nullptr) return 0;
  double spent_s = 0;
  int passes = 0;
  for (; passes < most_passes && spent_s < enough_s; ++passes) {
    spent_s += timed_pass(**runner_, device_, inputs_.fresh_value()).time.total_s;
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
  twin_ = load_shard(request_.files);
  twin_->move_to(device_.id());
  twin_bytes_ = device_.memory().allocated - before;
  return twin_.get();
}

}  // namespace shardprof
