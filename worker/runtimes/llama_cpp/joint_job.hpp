// Times each layer inside the passes of a whole model.
#pragma once

#include <random>

#include "worker/runtimes/llama_cpp/gguf_file.hpp"

namespace shardprof::llama {

class JointJob {
 public:
  explicit JointJob(const msg::LoadTogether& request);

  const msg::LoadedTogether& loaded() const { return loaded_; }
  msg::PassedTogether pass(const msg::PassTogether& request);

 private:
  /// Whether it has flash attention, and whether it is for several users.
  using Kind = std::pair<bool, bool>;
  static Kind kind_of(const Workload& workload);

  void make_contexts();
  void add_compute_buffers(const GgufFile& file, Device device);
  double measure_stop();
  std::vector<std::int64_t> made_up(std::int64_t count);

  std::vector<Workload> workloads_;
  std::vector<int> layers_;  // for each that is loaded, its index in the whole model
  std::set<int> stops_;
  llama_model_ptr model_;
  std::optional<GraphWatch> watch_;
  std::map<Kind, Context> contexts_;
  msg::LoadedTogether loaded_;
  bool is_on_cpu_ = true;
  double stop_s_ = 0;
  std::minstd_rand random_;
};

}  // namespace shardprof::llama
