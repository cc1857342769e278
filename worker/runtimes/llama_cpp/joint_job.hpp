// Times each layer inside the passes of a whole model.
#pragma once

#include <random>

#include "worker/runtimes/llama_cpp/gguf_file.hpp"
#include "worker/runtimes/llama_cpp/watch.hpp"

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

  void load(const GgufFile& file, const msg::LoadTogether& request, Device device);
  /// Returns the largest tensor of their caches.
  api::Tensor* make_contexts(int micro_batch);
  void add_compute_buffers(const GgufFile& file, Device device);
  double measure_detour(Device device);
  LlamaDevice measure_device(Device device, api::Tensor* largest);
  /// Leaves each user so many tokens in the cache, and llama.cpp with a graph for the next.
  void fill_cache(Context& context, std::int64_t users, std::int64_t tokens);
  /// Returns the laps of a token at that context, and the time of one that is not stopped.
  std::pair<Laps, double> time_token(Context& context, std::int64_t users, std::int64_t length);
  std::vector<std::int64_t> made_up(std::int64_t count);

  std::vector<Workload> workloads_;
  std::vector<int> layers_;  // for each that is loaded, its index in the whole model
  Stops stops_;
  std::optional<ScratchFile> part_;
  std::optional<Model> model_;
  std::map<Kind, Context> contexts_;
  msg::LoadedTogether loaded_;
  std::minstd_rand random_;
};

}  // namespace shardprof::llama
