#include "worker/inspect/tensor_census.hpp"

#include <set>

#include "worker/host_allocator.hpp"
#include "worker/values.hpp"

namespace shardprof {

std::vector<TensorGroup> TensorCensus::largest_surplus(const Counts& counts, const Counts& others) {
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

void TensorCensus::add_phase(const std::string& name, const std::vector<at::Tensor>& reachable) {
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

}  // namespace shardprof
