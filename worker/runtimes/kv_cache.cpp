#include "worker/runtimes/kv_cache.hpp"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>
#include <ranges>

#include "worker/tensors/values.hpp"

namespace shardprof {

Shape FixedCache::Part::sizes_for(const Workload& workload) const {
  return sizes_at(spec, Workload::decode(workload.batch, tokens_kept(workload.context, window)));
}

void avoid_cudnn_attention() { at::globalContext().setSDPUseCuDNN(false); }

FixedCache::FixedCache(const std::vector<msg::LayerFile>& files) {
  avoid_cudnn_attention();
  for (const msg::LayerFile& file : files) {
    std::vector<Part>& parts = layers_.emplace_back();
    const auto add = [&](const LayerCache& cache) {
      for (const TensorSpec& spec : cache.tensors) parts.push_back({spec, cache.window});
    };
    add(file.cache.value());
    std::ranges::for_each(file.later_caches, add);
  }
}

void FixedCache::reserve(const std::vector<Workload>& workloads, c10::Device device) {
  for (Part& part : std::views::join(layers_)) {
    std::int64_t elements = 0;
    for (const Workload& workload : workloads) {
      elements = std::max(elements, c10::multiply_integers(part.sizes_for(workload)));
    }
    // Written at once, so that it is resident and no pass takes its page faults.
    part.memory = at::zeros({elements}, at::device(device).dtype(parse_dtype(part.spec.dtype)));
  }
  arrange(workloads.at(0));
}

void FixedCache::arrange(const Workload& workload) {
  for (Part& part : std::views::join(layers_)) {
    const Shape sizes = part.sizes_for(workload);
    part.arranged = part.memory.narrow(0, 0, c10::multiply_integers(sizes)).view(sizes);
  }
}

void FixedCache::seek(std::int64_t user, std::int64_t position) {
  user_ = user;
  position_ = at::scalar_tensor(position, at::kLong);
}

void FixedCache::repeat() {
  for (const Part& part : std::views::join(layers_)) {
    const std::int64_t all = part.memory.numel();
    for (std::int64_t done = part.arranged.numel(); done > 0 && done < all; done *= 2) {
      const std::int64_t count = std::min(done, all - done);
      part.memory.narrow(0, done, count).copy_(part.memory.narrow(0, 0, count));
    }
  }
}

std::vector<at::Tensor> FixedCache::tensors() const {
  std::vector<at::Tensor> all;
  for (const Part& part : std::views::join(layers_)) all.push_back(part.arranged);
  return all;
}

std::uint64_t FixedCache::bytes() const {
  std::uint64_t bytes = 0;
  for (const Part& part : std::views::join(layers_)) bytes += part.memory.nbytes();
  return bytes;
}

std::int64_t FixedCache::tokens_in(const c10::IValue& prompt) const {
  return prompt.toTensor().size(1);
}

c10::IValue FixedCache::input_for(const Workload& workload, const c10::IValue& prompt,
                                  std::int64_t first_token) const {
  const at::Tensor& all = prompt.toTensor();
  if (workload.kind == Workload::Kind::prefill) return all.narrow(1, 0, workload.tokens);
  const at::Tensor chosen =
      at::arange(first_token, first_token + workload.batch).remainder(all.size(1));
  return all[0].index_select(0, chosen).unsqueeze(1);
}

std::vector<c10::IValue> FixedCache::arguments(std::size_t layer, std::int64_t batch) const {
  std::vector<c10::IValue> values{position_};
  for (const Part& part : layers_.at(layer))
    values.emplace_back(part.arranged.narrow(0, user_, batch));
  return values;
}

}  // namespace shardprof
