// The time and the memory of a placement.
//
// llama.cpp is a relay: the main host hands each device its input and takes its output, and a
// block whose experts are elsewhere makes a detour to them. These of its habits count too:
// - From 32 tokens on, the first GPU computes the CPU's blocks. It copies in their weights for each
//   micro-batch, and needs a buffer for them.
// - Several GPUs that hold the whole model overlap a prompt's micro-batches, and each then keeps
//   four copies of the inputs.
// - A server gets the attention mask with every micro-batch.
// - A server does not repack its weights, and nor does the CPU beside a GPU.
#pragma once

#include "orchestrator/plan/workloads/llama/placement.hpp"

namespace shardprof::llama {

/// What the choice of devices changes for the CPU.
struct Company {
  Company(const Cluster& cluster, const Stages& stages, const RunSettings& settings);

  std::size_t lender = 0;  // This GPU computes the CPU's part of a prompt, unless it is 0.
  bool unpacks = false;    // The CPU's weights lie in a GPU's host buffer, and are not repacked.
};

/// Whether llama.cpp has its devices work on several micro-batches at once.
bool overlaps(const Cluster& cluster, const Placement& placement);

/// Each list has an entry for each host.
struct RelayTimes {
  double total_s = 0;
  std::vector<double> compute_s;  // This is for the weights that it holds, wherever they are used.
  std::vector<double> link_s;     // Its link is busy for so long.
  std::vector<double> arrival_s;  // Its work waits so long for transfers.
};

/// The times of one pass through any placement with the same settings.
class Pass {
 public:
  /// `span` is as for `Curves::at`. Each server runs the threads that `server_threads` has for it.
  Pass(const Cluster& cluster, const RunSettings& settings, const std::vector<int>& server_threads,
       const Workload& workload, int span = 1);

  RelayTimes through(const Placement& placement, Period period = {}) const;

  // A search adds these up.
  double dense_s(std::size_t host, int layer, const Company& company) const;
  double experts_s(std::size_t host, int layer, const Company& company) const;
  /// Returns what it adds when the block is on one host and its experts on the other.
  double detour_s(std::size_t host, std::size_t of_experts, int layer,
                  const Company& company) const;
  double entry_s(std::size_t host) const;
  double exit_s(std::size_t host, bool ends_model) const;

 private:
  struct HostTimes {
    std::vector<double> dense_s;
    std::vector<double> experts_s;
    double unpacked_factor = 1;
  };
  class Walk;

  const HostTimes& times_on(std::size_t host) const;
  /// Returns the host that computes with the dense weights or the experts which `host` holds.
  std::size_t computing(std::size_t host, int layer, bool of_experts, const Company& company) const;
  double held_s(std::size_t host, int layer, bool of_experts, const Company& company) const;
  double hidden_bytes(int layer, bool of_experts) const;
  /// Returns what a device adds by stopping in mid-block, and handing over the choice of experts.
  double interruption_s(std::size_t host) const;

  const Cluster& cluster_;
  RunSettings settings_;
  std::vector<int> server_threads_;
  Workload workload_;
  int span_;
  std::int64_t tokens_;
  std::int64_t micro_batches_;
  std::int64_t lent_micro_batches_ = 0;
  double lent_share_ = 0;
  double mask_bytes_ = 0;
  mutable std::vector<HostTimes> times_;  // A host's are worked out when they are first needed.
};

/// Whether every profile shows what a prompt of that length takes with that micro-batch.
bool is_micro_batch_known(const Cluster& cluster, int micro_batch, int prompt);

struct HostMemory {
  double weights_bytes = 0;
  double cache_bytes = 0;
  double buffer_bytes = 0;
  double other_bytes = 0;  // llama.cpp's dry run has shown so much more, such as padding.

  /// The process or the device takes its own memory beside this.
  double bytes() const { return weights_bytes + cache_bytes + buffer_bytes + other_bytes; }
};

using Memories = std::vector<HostMemory>;

/// What dry runs have shown beyond the estimates. It carries over to placements that are alike.
class Corrections {
 public:
  /// With `only_adds`, no host's correction falls, so that a search cannot go round in circles.
  void learn(const Cluster& cluster, const Placement& placement, const Memories& estimated,
             const Memories& found, bool only_adds);
  void apply(const Cluster& cluster, const Placement& placement, Memories& estimated) const;

  /// Each host that `found` overfills gets a margin in every placement, or twice the one it has.
  void widen_margins(const Cluster& cluster, const Placement& placement, const Memories& found);
  void drop_margins() { margin_bytes_.clear(); }

 private:
  using Kind = std::tuple<bool, int, bool, bool, bool>;
  static Kind kind_of(const Cluster& cluster, const Placement& placement);

  std::map<Kind, std::map<std::size_t, HostMemory>> added_;
  std::map<std::size_t, double> margin_bytes_;
};

/// The memory of any placement with the same settings.
class MemoryModel {
 public:
  MemoryModel(const Cluster& cluster, const RunSettings& settings, const Generation& generation);

  Memories estimate(const Placement& placement) const;
  double cache_bytes(int layer) const { return cache_bytes_[layer]; }
  double buffer_bytes(std::size_t host, int layer) const;

 private:
  const Cluster& cluster_;
  RunSettings settings_;
  Generation generation_;
  double tokens_;  // So many go through at once, at most.
  std::vector<double> cache_bytes_;
  mutable std::vector<std::vector<double>> buffer_bytes_;
};

/// Returns how much memory the hosts lack in all. A layer that was not measured counts as a lot.
double lacking_bytes(const Cluster& cluster, const Placement& placement, const Memories& memories);

}  // namespace shardprof::llama
