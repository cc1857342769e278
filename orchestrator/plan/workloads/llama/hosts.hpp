// The hosts as llama.cpp's main host reaches them, and the model as llama.cpp can divide it.
//
// Here the main host's CPU is host 0, and a layer's index counts from 0.
#pragma once

#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/plan/scenario.hpp"

namespace shardprof::llama {

/// Its scheduler takes 16 backends, of which the CPU is one and a BLAS may be another.
constexpr int most_devices = 14;

struct Reach {
  std::string device;            // It is empty unless the host is a device of the main host.
  std::string rpc;               // It may be `unknown_rpc_address`.
  bool has_unused_link = false;  // It is such a device, though the user has given it a link.
  bool states_memory = false;    // Otherwise its memory was detected.
};

/// Makes each host a type of its own, with the main host's CPU first, and returns how each is
/// reached. Where no CPU was profiled, that can hold only the embedding.
std::vector<Reach> arrange_hosts(Scenario& scenario, const Reserve& reserve);

/// Returns the scenario with flash attention or without. It is empty if a profile lacks it.
std::optional<Scenario> attending(Scenario scenario, bool flash_attention);

/// The way between a host's memory and that of the main host's CPU.
struct Link {
  double latency_s = 0;
  double bytes_per_s = unlimited;

  double seconds(double bytes, double transfers = 1) const {
    return transfers * latency_s + bytes / bytes_per_s;
  }
};

/// What a profile says of a layer under one kind of attention.
struct LayerCurves {
  Curves whole;
  Curves experts;
  std::vector<double> variation;
  std::vector<double> prefill_variation;
};

struct Host : Reach {
  std::string name;
  double memory_bytes = unlimited;
  double runtime_bytes = 0;
  Link link;
  double free_bytes = unlimited;  // It has so much free now, if llama.cpp could be asked.
  double taken_bytes = 0;  // Of `runtime_bytes`, others have taken so much since its profile.
  Link profiled_link;      // The rows' times include the transfers over this one.
  double split_s = 0;      // It takes this long to leave its graph and go on, beside the transfers.
  bool is_tried = false;   // Otherwise the next three are assumed.
  bool is_lent = false;
  bool overlaps = false;
  bool has_host_buffer = false;
  /// A server that was profiled on its own host has that profile's device, and else none.
  std::string served_device;
  // These two are the profile's:
  int threads = 1;
  int prompt = 1;
  std::vector<Alternative> alternatives;
  std::vector<bool> is_measured;
  std::map<bool, std::vector<LayerCurves>> layers;  // The key says whether with flash attention.

  /// Returns the factor on its times in that phase. It is 1 where the trial has not compared them.
  double factor_with_threads(const std::string& phase, int count) const;
  double unpacked_factor(const std::string& phase) const;
};

struct ExpertTensor {
  int layer = 0;
  std::string name;
  double bytes = 0;
};

struct Layer {
  double dense_bytes = 0;  // These are all its weights but its experts'.
  double expert_bytes = 0;
  // Its experts are these among `Cluster::experts`, in the order in which they are used.
  std::size_t first_tensor = 0;
  std::size_t end_tensor = 0;
  double experts = 1;
  double used_experts = 1;
  int like = 0;  // This is the first layer whose experts do the same work.
};

struct Cluster {
  /// The scenario has been through `arrange_hosts`.
  Cluster(const Scenario& scenario, const std::vector<Reach>& reaches);

  Problem problem;  // It has the hosts, the cuts and the most stages for the searches.
  std::vector<Host> hosts;
  std::vector<Layer> layers;
  std::vector<ExpertTensor> experts;
  int last_block = 0;
  double hidden_bytes = 0;  // This and the next are for one token.
  double logits_bytes = 0;
  double tied_bytes = 0;  // The head shares so many with the embedding.
  LlamaSettings settings;
  bool has_blas = false;
  bool has_config_file = false;  // The flags cannot then rely on the usual defaults.

  /// A host whose memory was detected then counts on no more than that.
  void note_free_memory(std::size_t host, double bytes);

  int head() const { return static_cast<int>(layers.size()) - 1; }
  bool has_attention(bool flash_attention) const {
    return hosts[0].layers.contains(flash_attention);
  }
  Stage stage_on(std::size_t host, const LayerRange& range) const {
    return {host, hosts[host].name, range};
  }
};

}  // namespace shardprof::llama
