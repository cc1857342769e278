// A planning problem, with what is known of the model beyond its costs.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/model/model_source.hpp"
#include "orchestrator/plan/cluster.hpp"
#include "orchestrator/plan/cost_model.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// How many batches wait or travel on either side of a stage.
struct QueueDepths {
  int in = 2;
  int out = 2;
};

enum class Objective { latency, throughput };

/// What a plan must keep within.
struct Limits {
  std::optional<double> ttft_s;
  std::optional<double> tpot_s;
  std::optional<double> latency_s;  // of a forward pass

  bool are_on_tokens() const { return ttft_s || tpot_s; }
};

/// As the flags give it.
struct TrainingRequest {
  bool is_wanted = false;
  std::optional<std::string> optimizer;
  std::optional<Schedule> schedule;
  std::optional<int> microbatches;
  std::optional<int> global_batch;
  std::optional<int> replicas;
  std::optional<Recompute> recompute;

  /// Beside the microbatches, which `verify` has for other workloads too.
  bool any() const {
    return is_wanted || optimizer || schedule || global_batch || replicas || recompute;
  }
};

/// How llama.cpp's main host reaches another.
struct LlamaHost {
  std::string device;       // if it is one of its own
  std::string rpc;          // may be `unknown_rpc_address`
  bool is_guessed = false;  // that it is one of its own, though the user has given it a link
};

struct Scenario {
  Problem problem;
  Problem as_profiled;   // for our own workers, where `problem` is for the plan's consumer
  std::string consumer;  // the format whose consumer that is, if any
  std::vector<bool> states_runtime;  // by type: whether the user has set the runtime's memory
  std::string model_name;
  int batch_size = 0;
  std::vector<std::string> names;    // one per layer; empty where it is not known
  std::vector<Structure> structure;  // one per layer, or none
  bool has_pipeedge_layers = false;
  std::vector<Results> profiles;  // one per type of host; none with PipeEdge's three files
  std::vector<std::string> profile_files;
  // In generation. Once there is a plan, `problem` is the `step` of a `Serving` with these.
  std::optional<Generation> generation;
  int groups = 1;
  Objective objective = Objective::throughput;
  Limits limits;
  /// Under llama.cpp each host is a type of its own, and the first is the main host's CPU.
  std::vector<LlamaHost> llama_hosts;

  bool is_of_stand_in() const { return !profiles.empty() && profiles[0].is_of_stand_in(); }
  /// Of both problems.
  void set_step(const Step& step) { problem.step = as_profiled.step = step; }
};

/// What to look up in PipeEdge's three files.
struct PipeEdgeQuestion {
  std::string model_name = default_model;
  std::string dtype = "torch.float32";
  int batch_size = default_batch_size;
  std::string models_file = "models.yml";
  std::string types_file = "device_types.yml";
  std::string devices_file = "devices.yml";
};

struct PlanRequest {
  std::vector<std::string> results;
  std::string cluster;
  std::optional<int> stages;  // at most
  std::vector<AddedHosts> added;
  Resources resources;  // of hosts whose type does not state its own
  std::optional<double> reserve_bytes;
  QueueDepths queues;
  std::string cuts_for;  // a format, whose consumer may allow only some cuts
  PipeEdgeQuestion pipeedge;
  GenerationRequest generation;
  TrainingRequest training;
  std::optional<Objective> objective;
  Limits limits;
  std::optional<bool> flash_attention;
  bool is_one_machine = false;
  bool fills_stages = false;  // `stages` is not only the most
  /// Of llama.cpp's main host, a context that the plan chooses takes no more memory than this.
  double most_main_bytes = unlimited;

  bool reads_pipeedge_files() const { return results.empty() && cluster.empty(); }
};

Scenario read_scenario(const PlanRequest& request, Console& console);

/// On the machine that was profiled. The results must have a row for every layer.
Problem problem_on_one_host(const Results& results);

}  // namespace shardprof
