#include "worker/measure/pass_inputs.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/zeros.h>

#include "worker/measure/passes.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {

PassResult PassInputs::prepare(Shard& shard, Device& device, std::vector<Workload> workloads) {
  KvCache* cache = shard.cache();
  if (cache == nullptr) return {};
  cache_ = cache;
  const c10::IValue prompt = reader_.fresh_value();
  const Workload whole = workloads.emplace_back(Workload::prefill(cache->tokens_in(prompt)));
  cache->reserve(workloads, device.id());
  seek(shard, whole);
  PassResult result = timed_pass(shard, device, prompt);
  cache->repeat();
  return result;
}

void PassInputs::seek(Shard& shard, const Workload& workload) {
  KvCache* cache = shard.cache();
  if (cache == nullptr) return;
  cache->arrange(workload);
  cache->seek(0, workload.context - workload.tokens);
}

c10::IValue PassInputs::next(const Workload& workload) {
  c10::IValue value = reader_.fresh_value();
  if (!workload.generates()) return value;
  // A decode gets other tokens each time, as those would go to other experts.
  const std::int64_t first = decoded_;
  if (workload.kind == Workload::Kind::decode) decoded_ += workload.batch;
  return cache_->input_for(workload, value, first);
}

c10::IValue made_up_outputs(const msg::MakeUpOutputs& request) {
  const at::Generator generator = at::detail::createCPUGenerator(0);
  std::vector<c10::IValue> tensors;
  for (const TensorSpec& spec : request.specs) {
    at::Tensor tensor = at::zeros(sizes_at(spec, request.workload), parse_dtype(spec.dtype));
    tensors.emplace_back(tensor.is_floating_point() ? tensor.normal_(0, 1, generator) : tensor);
  }
  const c10::IValue value =
      tensors.size() == 1 ? tensors[0] : c10::ivalue::Tuple::create(std::move(tensors));
  return request.workload.trains() ? wanting_gradients(value) : value;
}

}  // namespace shardprof
