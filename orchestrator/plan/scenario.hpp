// A planning problem, with what is known of the model beyond its costs.
#pragma once

#include "orchestrator/base/terminal.hpp"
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
  std::optional<int> stages_per_host;

  int settled_stages_per_host() const {
    return stages_per_host.value_or(schedule == Schedule::interleaved ? 2 : 1);
  }
  /// Beside the microbatches, which `verify` has for other workloads too, and the replicas.
  bool any() const {
    return is_wanted || optimizer || schedule || global_batch || recompute || stages_per_host;
  }
};

/// Requests that arrive at a server, as the flags give them.
struct Traffic {
  std::optional<double> rate;
  bool wants_highest = false;
  bool has_server = false;  // A running one will get the requests.
  std::string requests_file;
  std::string calibration_file;
  // These two also hold for a server's plan with no arriving requests.
  std::optional<int> sequences;
  std::optional<int> batch_tokens;

  bool any() const {
    return wants_highest || has_server || rate || !requests_file.empty() ||
           !calibration_file.empty();
  }
};

/// How the hosts' devices are divided up. A stage runs on a group of `degree` devices of one host.
struct Layout {
  int degree = 1;
  int groups_per_host = 0;  // One replica has so many of each of its hosts. With 0 it has all.
  int host_sets = 1;        // Each type's hosts are divided among so many replicas.
};

/// Where a group of devices is.
struct Seat {
  std::string host;
  int first_device = 0;
  std::string name;  // It is the host's, unless that has several groups, as in "node-0:4-7".
};

/// The hosts, and what the model's layers cost on each.
struct Scenario {
  Problem problem;       // It is for the plan's consumer.
  Problem as_profiled;   // It is for our own workers, and is empty unless the plan is to be run.
  std::string consumer;  // The format whose consumer that is, if any.
  Cluster cluster;       // It has the resources that the flags give, too.
  std::vector<bool> states_runtime;  // Whether the user has set each type's memory of the runtime.
  std::string model_name;
  int batch_size = 0;
  std::vector<std::string> names;    // Each layer has one, which is empty where it is not known.
  std::vector<Structure> structure;  // Each layer has one, or none has.
  bool has_bare_layers = false;      // They have only a time and a size, and no names.
  std::vector<Results>
      profiles;  // Each type has one, unless it is from `PlanRequest::other_source`.
  std::vector<std::string> profile_files;
  std::vector<std::string> warnings;  // They came up as the files were read.

  // Where there is a choice of layouts, the problem's hosts are the groups of one replica.
  Layout layout;
  int replicas = 1;  // Training chooses its own, which are in the problem's step.
  std::map<std::string, std::vector<Seat>> seats;  // Each group has one for each replica.
  /// Each of the cluster's types has its whole results here, until a layout is chosen.
  std::shared_ptr<const std::vector<Results>> with_shares;

  Seat seat_of(const std::string& group, int replica = 0) const {
    return seats.contains(group) ? seats.at(group).at(replica) : Seat{group, 0, group};
  }
  bool is_of_stand_in() const { return !profiles.empty() && profiles[0].is_of_stand_in(); }
  std::string kind_text() const {
    return profiles.empty() ? Results().kind_text() : profiles[0].kind_text();
  }
};

struct PlanRequest {
  std::vector<std::string> results;
  std::string cluster;
  Cluster saved_hosts;        // Those of a saved plan take the place of the two above.
  std::optional<int> stages;  // at most
  std::vector<AddedHosts> added;
  Resources resources;  // of hosts whose type does not state its own
  std::optional<double> reserve_bytes;
  QueueDepths queues;
  std::string cuts_for;  // a format, whose consumer may allow only some cuts
  /// It reads another scheduler's files, where the request names no results.
  std::function<Scenario(const QueueDepths&, std::vector<std::string>& warnings)> other_source;
  GenerationRequest generation;
  TrainingRequest training;
  Traffic traffic;
  std::optional<int> tensor_parallel;
  std::optional<Layout> layout;  // A saved plan has chosen it.
  bool has_stages = false;       // The user gives them, so there is no choice of layouts.
  std::optional<Objective> objective;
  Limits limits;
  std::optional<bool> flash_attention;
  std::optional<int> micro_batch;
  bool asks_llama_cpp = true;          // Its own dry runs then give the memory and the baseline.
  std::optional<fs::path> model_file;  // They take this in place of the file that was profiled.
  bool is_one_machine = false;
  bool will_run = false;
  bool is_context_saved = false;  // It is that of a saved plan, and so yields to what a run needs.
  bool fills_stages = false;      // `stages` is not only the most.
  /// Of llama.cpp's main host, a context that the plan chooses takes no more memory than this.
  double most_main_bytes = unlimited;

  bool has_results() const { return !results.empty() || !cluster.empty() || !saved_hosts.empty(); }
};

Scenario read_scenario(const PlanRequest& request);

/// Each of the cluster's types has one of the profiles.
Scenario scenario_of(const Cluster& cluster, std::vector<Results> profiles,
                     const PlanRequest& request, std::vector<std::string>& warnings);

/// Measures the scenario's consumer on this machine, and makes that the runtime's memory on the CPU
/// hosts that state none. It returns a note that says so, which is empty if nothing has changed.
std::string allow_for_python(Scenario& scenario);

/// On the machine that was profiled. The results must have a row for every layer.
Problem problem_on_one_host(const Results& results);

}  // namespace shardprof
