// What a shard is given for pass after pass, under each of its workloads.
#pragma once

#include "worker/device/device.hpp"
#include "worker/runtimes/runtime.hpp"
#include "worker/tensors/bundle_io.hpp"

namespace shardprof {

struct PassResult;

/// A forward pass gets the whole bundle. In generation the bundle is what a real prompt has become
/// by this layer, and each pass gets some of its tokens, so experts are chosen as they would be.
class PassInputs {
 public:
  explicit PassInputs(Bundle bundle) : reader_(std::move(bundle)) {}

  /// Sets aside a decoder's cache for these workloads, and fills it with the keys and values of the
  /// whole prompt. Returns that pass, or an empty one if the shard has no cache.
  PassResult prepare(Shard& shard, Device& device, std::vector<Workload> workloads);
  /// Sets its cache to the workload's context, if it has one.
  static void seek(Shard& shard, const Workload& workload);
  /// Valid until the next call.
  c10::IValue next(const Workload& workload);

  BundleReader& reader() { return reader_; }

 private:
  BundleReader reader_;
  const KvCache* cache_ = nullptr;  // It is that of the shard which was prepared last.
  std::int64_t decoded_ = 0;
};

/// Seeded numbers of about the size of a hidden state's, and zeros for other types.
c10::IValue made_up_outputs(const msg::MakeUpOutputs& request);

}  // namespace shardprof
