#include "orchestrator/plan/formats/server_command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/reserve.hpp"

namespace shardprof {
namespace {

/// The stages that one command starts.
struct Machine {
  std::string name;
  std::vector<std::size_t> stages;
  std::vector<int> devices;  // Each rank has one.
};

class CommandWriter {
 public:
  CommandWriter(const Scenario& scenario, const Stages& stages, const Server& server)
      : scenario_(scenario), stages_(stages), server_(server) {}

  /// `number` tells the replica from the others on its first machine, and so gives it its ports.
  std::string command(const std::vector<Machine>& machines, std::size_t node, int number) {
    words_.clear();
    const Machine& own = machines[node];
    const bool is_vllm = scenario_.consumer == "vllm";
    if (stages_.size() > 1)
      set(is_vllm ? "VLLM_PP_LAYER_PARTITION" : "SGLANG_PP_LAYER_PARTITION",
          block_counts(scenario_, stages_));
    if (profile_of(own).is_accelerated()) {
      set("CUDA_VISIBLE_DEVICES", fmt::format("{}", fmt::join(own.devices, ",")));
    } else {
      set(is_vllm ? "VLLM_CPU_OMP_THREADS_BIND" : "SGLANG_CPU_OMP_THREADS_BIND", cpus_of(own));
    }
    is_vllm ? add_vllm(machines, node, number) : add_sglang(machines, node, number);
    const Settings& settings = profile_of(own).settings;
    if (settings.model_commit && !settings.model_source.text().starts_with('/'))
      add("--revision", settings.model_commit.text());
    if (settings.trust_remote_code.value_or(false)) words_.emplace_back("--trust-remote-code");
    if (node == 0) {
      add("--host", "127.0.0.1");
      add("--port", (is_vllm ? 8000 : 30000) + number);
    }
    return join(words_, " ") + "\n";
  }

 private:
  const Results& profile_of(const Machine& machine) const {
    return scenario_.profiles[stages_[machine.stages.front()].type];
  }
  void set(const std::string& variable, const std::string& value) {
    words_.push_back(variable + "=" + shell_word(value));
  }
  template <typename Value>
  void add(const std::string& flag, const Value& value) {
    words_.insert(words_.end(), {flag, shell_word(fmt::to_string(value))});
  }

  /// A name that starts with a dash would be taken for a flag.
  std::string model() const {
    const std::string name =
        scenario_.profiles[0].settings.model_source.value_or(scenario_.model_name);
    return name.starts_with('-') ? "./" + name : name;
  }
  std::string dtype() const {
    const std::string& name = scenario_.profiles[0].activation_dtype();
    return name.substr(name.find('.') + 1);
  }

  /// Stages that were profiled on CPUs of their own get those again.
  std::string cpus_of(const Machine& machine) const {
    std::vector<std::string> profiled;
    std::vector<std::string> in_order;
    for (std::size_t rank = 0; rank < machine.devices.size(); ++rank) {
      const Results& profile =
          scenario_.profiles[stages_[machine.stages[rank / scenario_.layout.degree]].type];
      const int threads = profile.settings.threads.value_or(1);
      const std::int64_t cores =
          std::max<std::int64_t>(profile.system.cores.value_or(limits::threads), threads);
      const auto first = static_cast<int>(machine.devices[rank] % (cores / threads) * threads);
      in_order.push_back(layers_cell(LayerRange{first, first + threads - 1}));
      profiled.push_back(profile.settings.cpus.text());
    }
    const bool are_own = profiled.size() > 1 && std::ranges::count(profiled, "") == 0 &&
                         std::set(profiled.begin(), profiled.end()).size() == profiled.size();
    return join(are_own ? profiled : in_order, "|");
  }

  /// Returns the least share of a device's memory that is not held back.
  double share_of_memory(const Machine& machine) const {
    double share = 1;
    for (const std::size_t stage : machine.stages) {
      const std::size_t type = stages_[stage].type;
      const Capacity& capacity = scenario_.problem.types[type].capacity;
      const int ranks = static_cast<int>(stages_.size()) * scenario_.layout.degree;
      const double usable_bytes =
          capacity.memory_bytes - further_reserve(scenario_.consumer, scenario_.profiles[type],
                                                  capacity, ranks, server_.sequences);
      if (std::isfinite(usable_bytes))
        share = std::min(share, usable_bytes / (capacity.memory_bytes + capacity.reserve_bytes));
    }
    return std::round(1000 * share) / 1000;
  }

  void add_vllm(const std::vector<Machine>& machines, std::size_t node, int number) {
    const Machine& own = machines[node];
    words_.insert(words_.end(), {"vllm", "serve", shell_word(model())});
    add("--tensor-parallel-size", scenario_.layout.degree);
    add("--pipeline-parallel-size", stages_.size());
    add("--dtype", dtype());
    add("--max-model-len", server_.context);
    add("--max-num-seqs", server_.sequences);
    add("--max-num-batched-tokens", server_.batch_tokens);
    if (const double share = share_of_memory(own); profile_of(own).is_accelerated() && share < 1)
      add("--gpu-memory-utilization", share);
    // vLLM shrinks each stage's cache to as many pages as the fullest stage has.
    std::int64_t bytes = 1;
    for (const std::size_t stage : own.stages)
      bytes = std::max(bytes, server_.cache.stage_bytes[stage]);
    add("--kv-cache-memory-bytes", bytes);
    if (server_.cache.hybrid_page_tokens > 0) add("--block-size", server_.cache.hybrid_page_tokens);
    if (machines.size() == 1) return;
    add("--distributed-executor-backend", "mp");
    add("--nnodes", machines.size());
    add("--node-rank", node);
    add("--master-addr", machines.front().name);
    add("--master-port", 29501 + number);
    if (node > 0) words_.emplace_back("--headless");
  }

  void add_sglang(const std::vector<Machine>& machines, std::size_t node, int number) {
    const Machine& own = machines[node];
    words_.insert(words_.end(), {"python", "-m", "sglang.launch_server"});
    add("--model-path", model());
    add("--tp-size", scenario_.layout.degree);
    add("--pp-size", stages_.size());
    add("--dtype", dtype());
    add("--context-length", server_.context);
    add("--max-running-requests", server_.sequences);
    add("--chunked-prefill-size", server_.batch_tokens);
    if (const double share = share_of_memory(own); share < 1) add("--mem-fraction-static", share);
    add("--max-total-tokens", server_.cache.reported_tokens);
    if (server_.cache.state_slots > 0) add("--max-mamba-cache-size", server_.cache.state_slots);
    if (!profile_of(own).is_accelerated()) add("--device", "cpu");
    if (machines.size() == 1) return;
    add("--nnodes", machines.size());
    add("--node-rank", node);
    // It takes several ports from this one on.
    add("--dist-init-addr", fmt::format("{}:{}", machines.front().name, 20000 + 100 * number));
  }

  const Scenario& scenario_;
  const Stages& stages_;
  const Server& server_;
  std::vector<std::string> words_;
};

std::vector<Machine> machines_of(const Scenario& scenario, const Stages& stages, int replica,
                                 bool has_machines) {
  const int degree = scenario.layout.degree;
  const std::vector<Json> numbers = devices_of(scenario, stages);
  std::vector<Machine> machines;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    Seat seat = scenario.seat_of(stages[i].host, replica);
    if (!has_machines) {
      const bool is_named = numbers[i].is_number() && scenario.replicas == 1;
      seat = {"", degree * (is_named ? numbers[i].get<int>()
                                     : static_cast<int>(replica * stages.size() + i))};
    }
    if (machines.empty() || machines.back().name != seat.host) machines.push_back({seat.host});
    machines.back().stages.push_back(i);
    for (int rank = 0; rank < degree; ++rank)
      machines.back().devices.push_back(seat.first_device + rank);
  }
  return machines;
}

}  // namespace

bool are_hosts_machines(const PlanRequest& request, const Scenario& scenario) {
  const auto has_devices = [](const ClusterType& type) {
    return type.resources.devices.has_value();
  };
  return std::ranges::any_of(scenario.cluster, has_devices) ||
         (!request.cluster.empty() && !request.is_one_machine);
}

void require_context(const Server& server) {
  if (server.cache.holds_context) return;
  throw Error(fmt::format(
      "the server would not start: beside its batches, its cache has room for {} tokens, which is "
      "too few for a context of {}; lower -c or --max-batch-tokens, or add hosts",
      server.cache.reported_tokens, server.context));
}

ConsumerPlan server_commands(const Scenario& scenario, const Stages& stages, const Server& server,
                             bool has_machines) {
  require_context(server);
  const auto is_other_kind = [&](const Stage& stage) {
    return scenario.profiles[stage.type].kind_of_device() !=
           scenario.profiles[stages.front().type].kind_of_device();
  };
  if (std::ranges::any_of(stages, is_other_kind)) {
    throw Error(server_name(scenario.consumer) +
                " runs on one kind of device, but this plan has several; leave the others out");
  }
  ConsumerPlan plan;
  CommandWriter writer(scenario, stages, server);
  std::map<std::string, int> started;  // So many replicas have their first rank on each machine.
  bool spans_machines = false;
  for (int replica = 0; replica < scenario.replicas; ++replica) {
    const std::vector<Machine> machines = machines_of(scenario, stages, replica, has_machines);
    spans_machines = spans_machines || machines.size() > 1;
    const int number = started[machines.front().name]++;
    for (std::size_t node = 0; node < machines.size(); ++node) {
      const std::string place = has_machines ? " on " + printable(machines[node].name) : "";
      if (scenario.replicas > 1) {
        plan.text += fmt::format("# Replica {}{}\n", replica + 1, place);
      } else if (machines.size() > 1) {
        plan.text += fmt::format("# Node {}{}\n", node, place);
      }
      plan.text += writer.command(machines, node, number);
    }
  }
  if (!scenario.profiles[stages.front().type].is_accelerated())
    plan.notes.emplace_back(
        "the commands are for CPUs, as profiled; profile with -d cuda for GPUs");
  plan.notes.push_back(
      fmt::format("the context, which limits a prompt and its answer together, is {}; -c sets it",
                  counted(server.context, "token")));
  if (spans_machines) {
    plan.notes.emplace_back(
        "each node needs the model, and must reach the first by the name in the commands");
  }
  plan.notes.emplace_back("the server listens only on its own machine until you change --host");
  if (scenario.replicas > 1)
    plan.notes.emplace_back(
        "each replica is a server of its own, so put a load balancer before them");
  if (server.cache.reported_tokens >= 2 * std::int64_t{server.sequences} * server.context) {
    plan.notes.push_back(fmt::format(
        "the cache has room for more than the {} at once that are planned; to serve more, profile "
        "with more --users, or give --max-sequences",
        counted(server.sequences, "request")));
  }
  return plan;
}

}  // namespace shardprof
