#include "worker/inspect/inspect.hpp"

#include <c10/core/GradMode.h>

#include "worker/bundle_io.hpp"
#include "worker/host_allocator.hpp"
#include "worker/inspect/operators.hpp"
#include "worker/inspect/tensor_census.hpp"
#include "worker/timed_pass.hpp"
#include "worker/values.hpp"

namespace shardprof {
namespace {

/// The compiler has optimised the code by then.
constexpr int warmup_passes = 3;
constexpr int recorded_passes = 3;

std::vector<TensorPhase> take_census(const msg::Load& load, Device& device, BundleReader& inputs) {
  TensorCensus census(device);
  const std::vector<at::Tensor> given = tensors_in(inputs.fresh_value());
  const auto add_phase = [&](const char* name, std::vector<at::Tensor> held) {
    held.insert(held.end(), given.begin(), given.end());
    census.add_phase(name, held);
  };
  add_phase("before_load", {});
  {
    const std::unique_ptr<Shard> shard = load_onto(device, load.files);
    add_phase("after_load", shard->tensors());
    c10::IValue output;
    for (int i = 0; i < warmup_passes; ++i) {
      output = timed_pass(*shard, device, inputs.fresh_value()).output;
    }
    std::vector<at::Tensor> held = shard->tensors();
    std::ranges::copy(tensors_in(output), std::back_inserter(held));
    add_phase("after_passes", std::move(held));
  }
  add_phase("after_release", {});
  return census.phases();
}

/// Of the pass whose length is the median.
std::vector<OpEvent> typical_operators(const msg::Load& load, Device& device,
                                       BundleReader& inputs) {
  const std::unique_ptr<Shard> shard = load_shard(load.files);
  shard->mark_modules();
  shard->move_to(device.id());
  keep_freed_memory();
  // The warm-up is under the profiler too, whose own allocations would otherwise take the memory
  // that the first recorded pass expects to reuse.
  return record_operators(device.id(), [&](const Record& record) {
    for (int i = 0; i < warmup_passes + recorded_passes; ++i) {
      const c10::IValue input = device.copy_in(inputs.fresh_value());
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

msg::Inspected inspect(const msg::Inspect& request, Segment inputs) {
  const c10::NoGradGuard no_autograd;
  BundleReader reader({request.load.inputs, std::move(inputs)});
  const std::unique_ptr<Device> device = open_device(request.load.device);
  msg::Inspected reply;
  if (request.tensors) reply.tensors = take_census(request.load, *device, reader);
  if (request.operators) reply.events = typical_operators(request.load, *device, reader);
  return reply;
}

}  // namespace shardprof
