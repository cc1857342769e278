#include "orchestrator/plan/formats/consumer_plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/text.hpp"
#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/formats/training_layout.hpp"

namespace shardprof {
namespace {

std::string host_list(const Stages& stages) {
  return yaml::emit(yaml::list_of(stages, [](const Stage& stage) {
    yaml::Node entry;
    entry.set(stage.host,
              yaml::list_of(std::array{stage.layers.first, stage.layers.last}, yaml::integer));
    return entry;
  }));
}

bool is_on_cpu(const Scenario& scenario, std::size_t type) {
  return !scenario.profiles.empty() && !scenario.profiles[type].is_accelerated();
}

std::vector<std::string> split_points(const Scenario& scenario, const Stages& stages) {
  std::vector<std::string> names;
  for (std::size_t i = 1; i < stages.size(); ++i) {
    names.push_back(scenario.structure[stages[i].layers.first - 1].module);
  }
  return names;
}

std::string split_spec(const Scenario& scenario, const Stages& stages) {
  std::string text = "from torch.distributed.pipelining import SplitPoint\n\nsplit_spec = {\n";
  for (const std::string& name : split_points(scenario, stages)) {
    // A string in JSON is one in Python too.
    text += fmt::format("    {}: SplitPoint.BEGINNING,\n", trim(json_text(name)));
  }
  return text + fmt::format(
                    "}}\n# The rank of each stage, where the ranks are the hosts in the order "
                    "listed.\nstage_ranks = [{}]\n",
                    fmt::join(ranks_of(scenario.problem, stages), ", "));
}

Json device_map(const Scenario& scenario, const Stages& stages) {
  const std::vector<Json> devices = devices_of(scenario, stages);
  Json map = Json::object();
  for (std::size_t i = 0; i < stages.size(); ++i) {
    for (int layer = stages[i].layers.first; layer <= stages[i].layers.last; ++layer) {
      for (const std::string& name : scenario.structure[layer - 1].holds) map[name] = devices[i];
    }
  }
  return map;
}

/// How to tell the consumer which host runs which stage; empty if it would assume the right ones.
std::string order_advice(const Scenario& scenario, const Stages& stages,
                         const std::string& format) {
  const std::vector<int> ranks = ranks_of(scenario.problem, stages);
  const std::vector<Json> devices = devices_of(scenario, stages);
  const bool names_devices =
      (counts_blocks(format) || format == "balance") && scenario.seats.empty();
  const std::span hosts(stages.begin(), scenario.problem.hosts_for(stages.size()));
  bool is_assumed = true;
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    is_assumed = is_assumed && std::cmp_equal(ranks[i], i) &&
                 (!names_devices || devices[i].is_string() || devices[i] == i);
  }
  if (is_assumed || format == "pipeedge" || format == "device-map") return "";
  const std::string order =
      "the stages run on " + join(hosts, ", ", std::mem_fn(&Stage::host)) + ", in that order: ";
  const auto dump = [](const Json& device) { return device.dump(); };
  if (format == "pt") {
    // PipeEdge refuses to load the data on a rank that has a later stage.
    return order + fmt::format("give PipeEdge -r {} -D {}", fmt::join(ranks, ","), ranks.front());
  }
  if (is_for_training(format)) return order + "give them the pipeline's ranks in that order";
  if (format == "split-spec") return order + "run stage i on the rank stage_ranks[i]";
  if (format == "balance")
    return order + "give the pipe devices=[" + join(devices, ", ", dump) + "]";
  const bool are_gpus = std::ranges::none_of(devices, &Json::is_string);
  return order + "number " + server_name(format) + "'s nodes so with --node-rank" +
         (are_gpus ? ", or on one machine set CUDA_VISIBLE_DEVICES=" + join(devices, ",", dump)
                   : "");
}

/// What else the consumer must be told; empty if nothing.
std::string other_advice(const Scenario& scenario, const Stages& stages,
                         const std::string& format) {
  if (format == "device-map") {
    const auto on_cpu = std::ranges::count_if(
        stages, [&](const Stage& stage) { return is_on_cpu(scenario, stage.type); });
    const bool has_gpu = std::ranges::any_of(scenario.profiles, &Results::is_accelerated);
    if (on_cpu > 1 || (on_cpu == 1 && !has_gpu)) {
      return "accelerate runs in one process, so all that was profiled on CPUs gets \"cpu\"; "
             "profile with -d cuda for a map of GPUs";
    }
    if (on_cpu == 1 && stages.size() > 1) {
      return "give dispatch_model main_device=\"cpu\", or it will run the CPU's layers on a GPU";
    }
  }
  if (format != "balance" || scenario.profiles.empty()) return "";
  for (const auto& [range, row] : scenario.profiles[0].layer_rows) {
    const bool takes_several =
        row.shape_in.size() > 1 ||
        (!scenario.structure.empty() && scenario.structure[range.first - 1].takes_several);
    if (!takes_several) continue;
    return fmt::format(
        "layer {} takes several values, but a Sequential passes on one, and a pipe sends only "
        "tensors; use the layers of Plan.sequential() in Python, as examples/balanced_pipe.py does",
        range.first);
  }
  return "";
}

std::string consumer_text(const Scenario& scenario, const Stages& stages,
                          const std::string& format) {
  if (is_for_training(format)) return training_layout(scenario, stages, format);
  if (format == "pipeedge") return host_list(stages);
  if (format == "pt") return partition_text(stages) + "\n";
  if (format == "split-spec") return split_spec(scenario, stages);
  if (format == "device-map") return json_text(device_map(scenario, stages));
  if (format == "vllm") return "VLLM_PP_LAYER_PARTITION=" + block_counts(scenario, stages) + "\n";
  if (format == "sglang")
    return "SGLANG_PP_LAYER_PARTITION=" + block_counts(scenario, stages) + "\n";
  const auto size = [](const Stage& stage) { return std::to_string(stage.layers.size()); };
  return "[" + join(stages, ",", size) + "]\n";
}

}  // namespace

std::string block_counts(const Scenario& scenario, const Stages& stages) {
  return join(stages, ",", [&](const Stage& stage) {
    return std::to_string(blocks_in(scenario, stage.layers));
  });
}

std::vector<int> ranks_of(const Problem& problem, const Stages& stages) {
  std::vector<int> ranks;
  for (const Stage& stage : stages) {
    const std::vector<std::string>& hosts = problem.types[stage.type].hosts;
    auto rank = std::ranges::find(hosts, stage.host) - hosts.begin();
    for (std::size_t type = 0; type < stage.type; ++type)
      rank += std::ssize(problem.types[type].hosts);
    ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

std::vector<Json> devices_of(const Scenario& scenario, const Stages& stages) {
  std::vector<std::int64_t> listed;  // of the type's first host
  std::vector<std::int64_t> profiled;
  std::set<std::int64_t> distinct;
  std::size_t gpus = 0;
  for (std::size_t type = 0; type < scenario.problem.types.size(); ++type) {
    const std::string device =
        scenario.profiles.empty() ? "" : scenario.profiles[type].settings.device.text();
    listed.push_back(static_cast<std::int64_t>(gpus));
    profiled.push_back(parse_integer(device.substr(device.find(':') + 1)).value_or(0));
    if (is_on_cpu(scenario, type)) continue;
    gpus += scenario.problem.types[type].hosts.size();
    distinct.insert(profiled.back());
  }
  std::vector<Json> devices;
  for (const Stage& stage : stages) {
    const std::vector<std::string>& hosts = scenario.problem.types[stage.type].hosts;
    const auto within = std::ranges::find(hosts, stage.host) - hosts.begin();
    const auto& first = distinct.size() == gpus ? profiled : listed;
    const Seat seat = scenario.seat_of(stage.host);
    devices.push_back(is_on_cpu(scenario, stage.type) ? Json("cpu")
                      : seat.name != seat.host        ? Json(seat.first_device)
                                                      : Json(first[stage.type] + within));
  }
  return devices;
}

Json consumer_values(const Scenario& scenario, const Stages& stages) {
  if (scenario.consumer == "device-map") return {{"device_map", device_map(scenario, stages)}};
  if (scenario.consumer == "split-spec") return {{"split_points", split_points(scenario, stages)}};
  return Json::object();
}

ConsumerPlan plan_for_consumer(const Scenario& scenario, const Stages& stages,
                               const std::string& format) {
  ConsumerPlan plan{
      consumer_text(scenario, stages, format),
      {order_advice(scenario, stages, format), other_advice(scenario, stages, format)}};
  std::erase(plan.warnings, "");
  if (counts_blocks(format) && std::ssize(stages) < scenario.problem.usable_hosts())
    plan.notes.push_back(fmt::format("start the server with a pipeline size of {}", stages.size()));
  if (counts_blocks(format) && scenario.layout.degree > 1)
    plan.notes.push_back(
        fmt::format("start the server with a tensor size of {}", scenario.layout.degree));
  if (counts_blocks(format) && scenario.replicas > 1)
    plan.notes.push_back(fmt::format("the plan is for {} such servers", scenario.replicas));
  return plan;
}

}  // namespace shardprof
