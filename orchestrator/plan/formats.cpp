#include "orchestrator/plan/formats.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/text.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/plan/choose_plan.hpp"
#include "orchestrator/plan/choose_step.hpp"
#include "orchestrator/plan/consumers.hpp"
#include "orchestrator/plan/llama_cpp.hpp"
#include "orchestrator/plan/training_formats.hpp"
#include "orchestrator/results/sums.hpp"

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

/// Of each stage's host: its place among all the hosts, in the order in which they are listed.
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

bool is_on_cpu(const Scenario& scenario, std::size_t type) {
  return !scenario.profiles.empty() && !scenario.profiles[type].is_accelerated();
}

/// Of each stage, taking the hosts for the devices of one machine: "cpu" or a GPU's number. That is
/// the profiled one if each GPU has a profile of its own, and else they count in the order listed.
std::vector<Json> devices_of(const Scenario& scenario, const Stages& stages) {
  if (!scenario.llama_hosts.empty()) {
    std::vector<Json> names{Json("cpu")};
    for (const std::string& name : offloaded(scenario, stages).devices) names.emplace_back(name);
    return names;
  }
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
    devices.push_back(is_on_cpu(scenario, stage.type) ? Json("cpu")
                                                      : Json(first[stage.type] + within));
  }
  return devices;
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

std::string block_counts(const Scenario& scenario, const Stages& stages) {
  return join(stages, ",", [&](const Stage& stage) {
    return std::to_string(blocks_in(scenario, stage.layers));
  });
}

/// How to tell the consumer which host runs which stage; empty if it would assume the right ones.
std::string order_advice(const Scenario& scenario, const Stages& stages,
                         const std::string& format) {
  const std::vector<int> ranks = ranks_of(scenario.problem, stages);
  const std::vector<Json> devices = devices_of(scenario, stages);
  const bool names_devices = counts_blocks(format) || format == "balance";
  bool is_assumed = true;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    is_assumed = is_assumed && std::cmp_equal(ranks[i], i) &&
                 (!names_devices || devices[i].is_string() || devices[i] == i);
  }
  if (is_assumed || format == "pipeedge" || format == "device-map") return "";
  const std::string order =
      "the stages run on " + join(stages, ", ", std::mem_fn(&Stage::host)) + ", in that order: ";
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
    if (on_cpu > 1) {
      return "accelerate runs in one process, so the stages that were profiled on CPUs all get "
             "\"cpu\"; profile with -d cuda for a map of GPUs";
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

Json bytes_json(double bytes) { return bytes == unlimited ? Json() : Json(whole_bytes(bytes)); }

Json interval_json(const std::optional<Interval>& interval) {
  return interval ? Json::array({interval->low, interval->high}) : Json();
}

Json even_split_json(const Scenario& scenario, const Stages& stages) {
  const auto [even, time_s, is_within] = compare_with_even_split(scenario, stages);
  Json json{{"partition", partition_text(even.stages)},
            {"fits", even.cost.fits},
            {"within_limits", is_within},
            {"bottleneck_s", even.cost.bottleneck_s()},
            {"gain", even.gain},
            {"noise", even.noise ? Json(*even.noise) : Json()},
            {"beyond_noise", even.noise ? Json(even.gain > *even.noise) : Json()}};
  if (scenario.problem.step) json["step_s"] = time_s;
  if (!scenario.generation) return json;
  json["tpot_s"] = time_s;
  json["kv_capacity_tokens"] =
      bytes_json(cache_capacity(scenario.problem, *scenario.generation, even.stages));
  return json;
}

Json generation_json(const Scenario& scenario, const Stages& stages) {
  const Generation& generation = scenario.generation.value();
  const TokenCost cost = token_cost(scenario, stages);
  const auto longest = longest_context(scenario.problem, generation, scenario.groups, stages);
  return {{"objective", scenario.objective == Objective::latency ? "latency" : "throughput"},
          {"prompt", generation.prompt},
          {"gen", generation.gen},
          {"context", generation.context},
          {"users", generation.users},
          {"groups", scenario.groups},
          {"ttft_s", cost.ttft_s},
          {"tpot_s", cost.tpot_s},
          {"tokens_per_s", cost.tokens_per_s},
          {"sustained_tokens_per_s", cost.sustained_tokens_per_s(generation)},
          {"requests_per_s", cost.requests_per_s(generation)},
          {"loaded_tpot_s", loaded_tpot_s(scenario.problem, generation, scenario.groups, stages)},
          {"max_context", longest ? Json(*longest) : Json()},
          {"kv_capacity_tokens", bytes_json(cache_capacity(scenario.problem, generation, stages))}};
}

Json llama_cpp_json(const Scenario& scenario, const Stages& stages) {
  const auto flags_of = [&](const Stages& those) {
    return obstacle_to_flags(scenario, those).empty() ? Json(llama_cpp_flags(scenario, those))
                                                      : Json();
  };
  const Stages own = split_by_memory(scenario);
  Json split{{"partition", partition_text(own)},
             {"flags", flags_of(own)},
             {"fits", cost_of(scenario.problem, own).fits}};
  if (can_be_predicted(scenario, own)) {
    const TokenCost cost = token_cost(scenario, own);
    split.update(
        {{"ttft_s", cost.ttft_s}, {"tpot_s", cost.tpot_s}, {"tokens_per_s", cost.tokens_per_s}});
  }
  return {{"flags", flags_of(stages)},
          {"prompt_cache_bytes", prompt_cache_bytes(scenario, stages)},
          {"flash_attention", scenario.profiles[0].llama_settings().flash_attention == "on"},
          {"split_by_memory", split}};
}

}  // namespace

Json intervals_json(const Intervals& intervals, const Scenario& scenario) {
  Json json{{"bottleneck_interval_s", interval_json(intervals.bottleneck)}};
  if (scenario.problem.step) json["step_interval_s"] = interval_json(intervals.step);
  if (!scenario.generation) return json;
  json["ttft_interval_s"] = interval_json(intervals.ttft);
  json["tpot_interval_s"] = interval_json(intervals.tpot);
  return json;
}

std::string plan_json(const Scenario& scenario, const Plan& plan) {
  const PipelineCost cost = cost_of(scenario.problem, plan.stages);
  const std::vector<int> ranks = ranks_of(scenario.problem, plan.stages);
  const std::vector<Json> devices = devices_of(scenario, plan.stages);
  const Intervals intervals = intervals_of(scenario, plan.stages);
  Json stages = Json::array();
  for (const auto& [type, host, layers] : plan.stages) {
    const StageCost& stage = cost.stages[stages.size()];
    stages.push_back(
        {{"host", host},
         {"type", scenario.problem.types[type].name},
         {"rank", ranks[stages.size()]},
         {"device", devices[stages.size()]},
         {"layer_start", layers.first},
         {"layer_end", layers.last},
         {"name_start", scenario.names[layers.first - 1]},
         {"name_end", scenario.names[layers.last - 1]},
         {"time_s", stage.time_s()},
         {"compute_s", stage.compute_s},
         {"compute_interval_s", interval_json(intervals.stages[stages.size()])},
         {"hand_over_s", stage.hand_over_s},
         {"transfer_s", stage.transfer_s},
         {"memory_bytes", bytes_json(stage.memory_bytes)},
         {"headroom_bytes", bytes_json(stage.headroom_bytes)},
         {"reserve_bytes", whole_bytes(scenario.problem.types[type].capacity.reserve_bytes)},
         {"load", cost.load_of(stage)}});
    if (scenario.generation) stages.back()["kv_cache_bytes"] = whole_bytes(stage.cache_bytes);
    if (stage.training) stages.back().update(training_json(*stage.training));
  }
  const double bottleneck_s = cost.bottleneck_s();
  const double least_s = objective_s(scenario, plan.is_preferred ? plan.ties[0] : plan.stages);
  Json json({{"model_name", scenario.model_name},
             {"batch_size", scenario.batch_size},
             {"bottleneck_s", bottleneck_s},
             {"samples_per_s", scenario.generation ? token_cost(scenario, plan.stages).tokens_per_s
                                                   : scenario.batch_size / bottleneck_s},
             {"latency_s", cost.latency_s},
             {"exact", !plan.bound_s},
             {"lower_bound_s", std::min(least_s, plan.bound_s.value_or(least_s))},
             {"stages", stages},
             {"even_split", even_split_json(scenario, plan.stages)}});
  json.update(intervals_json(intervals, scenario));
  json["latency_interval_s"] = interval_json(intervals.latency);
  json["ties"] = Json::array();
  for (const Stages& tie : plan.ties) {
    json["ties"].push_back(
        {{"partition", partition_text(tie)}, {"time_s", objective_s(scenario, tie)}});
  }
  if (scenario.generation) json.update(generation_json(scenario, plan.stages));
  if (!scenario.llama_hosts.empty()) json.update(llama_cpp_json(scenario, plan.stages));
  if (scenario.problem.step) json.update(step_json(scenario, plan.stages, *cost.step_s));
  if (scenario.consumer == "device-map") json["device_map"] = device_map(scenario, plan.stages);
  if (scenario.consumer == "split-spec") json["split_points"] = split_points(scenario, plan.stages);
  for (std::size_t type = 0; type < scenario.profiles.size(); ++type) {
    json["results"][scenario.problem.types[type].name] = scenario.profile_files[type];
  }
  return json_text(scenario.is_of_stand_in() ? without_speeds(std::move(json)) : json);
}

Json without_speeds(Json json) {
  const std::function<void(Json&)> clear = [&](Json& part) {
    for (const auto& [key, value] : part.items()) {
      if (key == "samples" || (key.ends_with("_s") && !key.ends_with("transfer_s"))) {
        if (key == "samples" || !value.is_object()) value = nullptr;
      } else if (value.is_structured() && key != "results" && key != "device_map") {
        clear(value);
      }
    }
  };
  clear(json);
  json["stand_in"] = true;
  return json;
}

std::string describe_capacity(const Scenario& scenario, const Stages& stages) {
  if (!scenario.generation) return "";
  const auto tokens = [&](const Stages& own) {
    return cache_capacity(scenario.problem, *scenario.generation, own);
  };
  const Stages even = compare_with_even_split(scenario, stages).split.stages;
  if (tokens(stages) == unlimited) return "";
  return fmt::format(
      "the fullest stage has room for the cache of {:.0f} tokens over all users; with an even "
      "split over {}, for {:.0f}",
      tokens(stages), counted(std::ssize(even), "host"), tokens(even));
}

ConsumerPlan plan_for_consumer(const Scenario& scenario, const Stages& stages,
                               const std::string& format) {
  if (format == llama_cpp_name) return {llama_cpp_flags(scenario, stages) + "\n"};
  ConsumerPlan plan{
      consumer_text(scenario, stages, format),
      {order_advice(scenario, stages, format), other_advice(scenario, stages, format)}};
  if (scenario.problem.step)
    std::ranges::move(training_advice(scenario, stages, format), std::back_inserter(plan.warnings));
  std::erase(plan.warnings, "");
  return plan;
}

namespace {

/// PipeDream splits a line at " -- ", and takes a name that starts with "Input" for an input.
std::string node_name(int layer, const Row& row) {
  std::string name = trim(printable(row.name));
  for (std::size_t at = 0; (at = name.find("--")) != std::string::npos;) name.erase(at, 1);
  if (!name.empty() && !name.starts_with("Input")) return name;
  return trim(fmt::format("Layer{} {}", layer, name));
}

std::string node_line(int number, const std::string& name, double forward_s, double backward_s,
                      double output_bytes, double weights_bytes) {
  return fmt::format(
      "node{} -- {} -- forward_compute_time={:.6f}, backward_compute_time={:.6f}, "
      "activation_size={:.1f}, parameter_size={:.1f}\n",
      number, name, forward_s * 1e3, backward_s * 1e3, output_bytes, weights_bytes);
}

std::string pipedream_graph(const Results& whole) {
  const std::vector<double> bytes = bytes_at_cuts(whole);
  std::string nodes = node_line(1, "Input", 0, 0, bytes[0], 0);
  std::string edges;
  for (const auto& [range, row] : whole.layer_rows) {
    const int layer = range.first;
    const double weights =
        row.weights_bytes ? static_cast<double>(*row.weights_bytes) : row.memory_mb * 1e6;
    nodes += node_line(layer + 1, node_name(layer, row), row.forward_s.value_or(row.additive_s()),
                       row.insight.backward_s.value_or(0), bytes[layer], weights);
    edges += fmt::format("\tnode{} -- node{}\n", layer, layer + 1);
  }
  return nodes + edges;
}

}  // namespace

void write_pipedream_graph(const Results& results, const std::string& file, Console& console) {
  constexpr FileKind graph{"a PipeDream graph",
                           [](const fs::path& /*path*/, const std::string& start) {
                             return start.starts_with("node") &&
                                    start.find(" -- forward_compute_time=") != std::string::npos;
                           }};
  OutputFile(file, graph).replace(pipedream_graph(results));
  console.note("wrote " + file);
  const std::string lacking =
      layers_where(results, [](const Row* row) { return !row->insight.backward_s; });
  if (!lacking.empty()) {
    console.warning("the backward time is 0 for " + lacking +
                    "; run profile again with --backward");
  }
}

}  // namespace shardprof
