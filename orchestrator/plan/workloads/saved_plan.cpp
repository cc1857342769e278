#include "orchestrator/plan/workloads/saved_plan.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/workloads/step_view.hpp"

namespace shardprof {
namespace {

constexpr std::array resource_keys{
    std::pair{"memory_bytes", &Resources::memory_bytes},
    std::pair{"detected_memory_bytes", &Resources::detected_bytes},
    std::pair{"bandwidth_bytes", &Resources::bytes_per_s},
    std::pair{"latency", &Resources::latency_s},
    std::pair{"runtime_bytes", &Resources::runtime_bytes},
    std::pair{"interconnect_bytes", &Resources::interconnect_bytes_per_s},
    std::pair{"interconnect_latency", &Resources::interconnect_latency_s},
};

Json type_json(const ClusterType& type) {
  Json json{{"name", type.name}, {"hosts", type.hosts}};
  for (const auto& [key, member] : resource_keys) {
    if (const auto& value = type.resources.*member) json[key] = *value;
  }
  if (type.resources.devices) json["devices"] = *type.resources.devices;
  if (!type.rpc.empty()) json["rpc"] = type.rpc;
  for (const HandOver& cost : type.hand_over)
    json["hand_over"].push_back(
        {{"bytes", cost.bytes}, {"send_time", cost.send_s}, {"receive_time", cost.receive_s}});
  return json;
}

ClusterType read_type(const yaml::Node& results, const yaml::Node& node) {
  const auto texts = [&](const char* key) {
    return yaml::read_list(node.section(key), [](const yaml::Node& one) { return one.as_text(); });
  };
  if (results.find(node.at("name").as_text()) == nullptr)
    node.at("name").reject("a type that `results` names");
  ClusterType type{.name = node.at("name").as_text(),
                   .results = results.at(node.at("name").as_text()).as_path(),
                   .hosts = texts("hosts"),
                   .rpc = texts("rpc"),
                   .hand_over = from_yaml<std::vector<HandOver>>(node.section("hand_over"))};
  if (type.hosts.empty() || (!type.rpc.empty() && type.rpc.size() != type.hosts.size()))
    throw yaml::BadValue(node.line,
                         "a type needs hosts, and an `rpc` for each of them or for none");
  for (const std::string& address : type.rpc) {
    if (!address.empty() && address != unknown_rpc_address) parse_rpc_address(address);
  }
  for (const auto& [key, member] : resource_keys) {
    if (const yaml::Node* value = node.find(key)) type.resources.*member = value->as_quantity();
  }
  if (const yaml::Node* devices = node.find("devices"))
    type.resources.devices = static_cast<int>(devices->as_int(1, limits::devices));
  return type;
}

/// Returns what the plan was made from.
Json source_json(const Pipeline& pipeline) {
  const PlanRequest& request = pipeline.request;
  const Settings& settings = pipeline.scenario.profiles.at(0).settings;
  Json json{{"cuts_for", request.cuts_for},
            {"one_machine", request.is_one_machine},
            {"from_cluster", !request.cluster.empty()},
            {"model_hash", settings.model_hash.text()},
            {"checkpoint", settings.checkpoint.value_or({})},
            {"batch_size", pipeline.scenario.profiles[0].batch_size}};
  if (request.reserve_bytes) json["reserve_bytes"] = *request.reserve_bytes;
  if (request.stages && !request.cluster.empty()) json["most_stages"] = *request.stages;
  const Layout& layout = pipeline.scenario.layout;
  if (!pipeline.scenario.seats.empty())
    json["layout"] = {{"groups_per_host", layout.groups_per_host}, {"host_sets", layout.host_sets}};
  for (const auto& [key, file] : {std::pair{"requests", request.traffic.requests_file},
                                  {"calibration", request.traffic.calibration_file}}) {
    if (!file.empty()) json[key] = fs::absolute(file).lexically_normal().string();
  }
  for (const ClusterType& type : pipeline.scenario.cluster)
    json["types"].push_back(type_json(type));
  return json;
}

Json stages_json(const Pipeline& pipeline, const PipelineCost& cost) {
  const Scenario& scenario = pipeline.scenario;
  const Stages& stages = pipeline.plan.stages;
  const std::vector<int> ranks = ranks_of(scenario.problem, stages);
  std::map<Period, PipelineCost> costs;
  Json all = Json::array();
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const auto& [type, host, layers] = stages[i];
    const StageCost& stage = cost.stages[i];
    const auto compute_s = [&](Period period) {
      if (!costs.contains(period)) costs[period] = pipeline.cost(period);
      return costs[period].stages[i].compute_s;
    };
    all.push_back(
        {{"host", host},
         {"type", scenario.problem.types[type].name},
         {"rank", ranks[i]},
         {"layer_start", layers.first},
         {"layer_end", layers.last},
         {"name_start", scenario.names[layers.first - 1]},
         {"name_end", scenario.names[layers.last - 1]},
         {"time_s", stage.time_s()},
         {"compute_s", stage.compute_s},
         {"compute_interval_s",
          interval_json(interval_of(scenario.problem, {stages[i]}, compute_s))},
         {"hand_over_s", stage.hand_over_s},
         {"transfer_s", stage.transfer_s},
         {"memory_bytes", bytes_json(stage.memory_bytes)},
         {"headroom_bytes", bytes_json(stage.headroom_bytes)},
         {"reserve_bytes", whole_bytes(scenario.problem.types[type].capacity.reserve_bytes)},
         {"load", cost.load_of(stage)}});
    all.back().update(pipeline.stage_values(i, stage));
  }
  return all;
}

}  // namespace

std::string plan_json(const Pipeline& pipeline) {
  const Scenario& scenario = pipeline.scenario;
  const Plan& plan = pipeline.plan;
  const PipelineCost cost = pipeline.cost({});
  const double least_s = pipeline.objective_s(plan.is_preferred ? plan.ties[0] : plan.stages);
  const auto latency_s = [&](Period period) { return pipeline.cost(period).latency_s; };
  Json json(
      {{"model_name", scenario.model_name},
       {"batch_size", scenario.batch_size},
       {"bottleneck_s", cost.bottleneck_s()},
       {"samples_per_s", pipeline.samples_per_s()},
       {"latency_s", cost.latency_s},
       {"latency_interval_s", interval_json(interval_of(scenario.problem, plan.stages, latency_s))},
       {"exact", !plan.bound_s},
       {"lower_bound_s", std::min(least_s, plan.bound_s.value_or(least_s))},
       {"stages", stages_json(pipeline, cost)},
       {"ties", Json::array()}});
  if (pipeline.is_unproved) json.update({{"exact", false}, {"lower_bound_s", nullptr}});
  for (const Stages& tie : plan.ties)
    json["ties"].push_back(
        {{"partition", partition_text(tie)}, {"time_s", pipeline.objective_s(tie)}});
  for (const SummaryLines& lines : {pipeline.speed(), pipeline.room(), pipeline.gain()}) {
    for (const SummaryLine& line : lines) json.update(line.values);
  }
  json.update(consumer_values(scenario, plan.stages));
  if (scenario.is_of_stand_in()) json = without_speeds(std::move(json));
  for (const ClusterType& type : scenario.cluster)
    json["results"][type.name] = fs::absolute(type.results).lexically_normal().string();
  if (!scenario.profiles.empty()) json["made_from"] = source_json(pipeline);
  return json_text(json);
}

Json without_speeds(Json json) {
  const std::function<void(Json&)> clear = [&](Json& part) {
    for (const auto& [key, value] : part.items()) {
      if (key == "samples" || (key.ends_with("_s") && !key.ends_with("transfer_s"))) {
        if (key == "samples" || !value.is_object()) value = nullptr;
      } else if (value.is_structured() && key != "device_map") {
        clear(value);
      }
    }
  };
  clear(json);
  json["stand_in"] = true;
  return json;
}

SavedPlan::SavedPlan(std::string path) : path_(std::move(path)) {
  yaml::in_file(path_, [&] {
    root_ = yaml::parse(read_file(path_));
    if (root_.kind != yaml::Node::Kind::map || root_.section("stages").items.empty())
      throw yaml::BadValue(0, "this is not the output of `shardprof plan --format json`");
    for (const yaml::Node& stage : root_.at("stages").as_list()) {
      const int first = stages_.empty() ? 1 : stages_.back().layers.last + 1;
      if (const yaml::Node& start = stage.at("layer_start"); start.as_int(1) != first)
        start.reject(fmt::format("{}, so that the stages have no gap or overlap", first));
      stages_.push_back(
          {.host = stage.text_or("host", ""),
           .layers = {first,
                      static_cast<int>(stage.at("layer_end").as_int(first, limits::layers))}});
    }
  });
}

int SavedPlan::hosts() const {
  return yaml::in_file(path_, [&] {
    const yaml::Node* each = root_.find("stages_per_host");
    const std::int64_t count = std::ssize(stages_);
    return static_cast<int>(count / (each != nullptr ? each->as_int(1, count) : 1));
  });
}

void SavedPlan::complete(PlanRequest& request) const {
  yaml::in_file(path_, [&] {
    complete_hosts(request);
    complete_workload(request);
  });
}

void SavedPlan::complete_hosts(PlanRequest& request) const {
  const yaml::Node& source = root_.section("made_from");
  if (request.cuts_for.empty()) request.cuts_for = source.text_or("cuts_for", "");
  if (const yaml::Node* is_one = source.find("one_machine"))
    request.is_one_machine |= is_one->as_bool();
  if (!request.cluster.empty()) return;
  Cluster types = yaml::read_list(source.section("types"), [&](const yaml::Node& type) {
    return read_type(root_.at("results"), type);
  });
  if (types.empty()) {
    if (request.results.empty())
      throw UsageError(path_ + " does not say which results it was made from; name them too");
    const yaml::Node* replicas = root_.find("replicas");
    const std::int64_t all =
        hosts() * (replicas != nullptr ? replicas->as_int(1, limits::hosts) : 1);
    request.stages = request.stages.value_or(std::min<std::int64_t>(all, limits::hosts));
    return;
  }
  std::vector<fs::path> files;
  for (const ClusterType& type : types) {
    if (std::ranges::count(files, type.results) == 0) files.push_back(type.results);
  }
  const std::vector<std::string> given = std::exchange(request.results, {});
  // A plan may have been chosen among more files than it uses, as among batch sizes.
  const bool names_its_own = std::ranges::all_of(files, [&](const fs::path& file) {
    return std::ranges::any_of(given, [&](const std::string& one) {
      return fs::absolute(one).lexically_normal() == file;
    });
  });
  if (!given.empty() && !names_its_own && given.size() != files.size()) {
    throw UsageError(fmt::format("{} was made from {}, but the command line has {}", path_,
                                 counted(std::ssize(files), "results file"), given.size()));
  }
  for (ClusterType& type : types) {
    if (!given.empty() && !names_its_own)
      type.results = given[std::ranges::find(files, type.results) - files.begin()];
    if (!fs::exists(type.results))
      throw Error(fmt::format("the results of {} are no longer at {}; name their new place", path_,
                              type.results.string()));
    Resources resources = request.resources;
    resources.fill_from(type.resources);
    resources.detected_bytes = type.resources.detected_bytes;
    type.resources = resources;
  }
  request.saved_hosts = std::move(types);
  if (const yaml::Node* most = source.find("most_stages"); most != nullptr && !request.stages)
    request.stages = std::max(static_cast<int>(most->as_int(1, limits::hosts)), hosts());
  if (source.at("from_cluster").as_bool()) request.cluster = path_;
  if (const yaml::Node* reserve = source.find("reserve_bytes");
      reserve != nullptr && !request.resources.memory_bytes)
    request.reserve_bytes = request.reserve_bytes.value_or(reserve->as_quantity());
}

void SavedPlan::complete_workload(PlanRequest& request) const {
  const auto take = [&](const char* key, std::optional<int>& value, int most) {
    const yaml::Node* node = root_.find(key);
    if (node != nullptr && !value) value = static_cast<int>(node->as_int(1, most));
  };
  GenerationRequest& generation = request.generation;
  request.is_context_saved = !generation.context && root_.find("context") != nullptr;
  take("prompt", generation.prompt, limits::tokens);
  take("gen", generation.gen, limits::tokens);
  take("context", generation.context, limits::tokens);
  take("users", generation.users, limits::users);
  if (request.is_context_saved) generation.context = generation.least_context();
  if (const yaml::Node* flash = root_.find("flash_attention");
      flash != nullptr && !request.flash_attention)
    request.flash_attention = flash->as_bool();
  take("ubatch_size", request.micro_batch, limits::tokens);
  take("tensor_parallel", request.tensor_parallel, limits::devices);
  const yaml::Node& source = root_.section("made_from");
  if (const yaml::Node* layout = source.find("layout");
      layout != nullptr && !request.training.replicas) {
    request.layout = {static_cast<int>(root_.at("tensor_parallel").as_int(1, limits::devices)),
                      static_cast<int>(layout->at("groups_per_host").as_int(0, limits::devices)),
                      static_cast<int>(layout->at("host_sets").as_int(1, limits::hosts))};
  }
  if (Traffic& traffic = request.traffic; traffic.any()) {
    if (root_.text_or("flags", "").empty()) {
      take("max_sequences", traffic.sequences, limits::users);
      take("max_batch_tokens", traffic.batch_tokens, limits::tokens);
    }
    if (const yaml::Node* rate = root_.find("request_rate"); rate != nullptr && !traffic.rate) {
      if (rate->as_quantity() == 0) rate->reject("above 0");
      traffic.rate = rate->as_quantity();
    }
    if (traffic.requests_file.empty()) traffic.requests_file = source.text_or("requests", "");
    if (traffic.calibration_file.empty())
      traffic.calibration_file = source.text_or("calibration", "");
  }
  TrainingRequest& training = request.training;
  take("replicas", training.replicas, limits::hosts);
  if (!training.global_batch) take("microbatches", training.microbatches, limits::microbatches);
  if (const yaml::Node* schedule = root_.find("schedule");
      schedule != nullptr && !training.schedule)
    training.schedule = read_schedule(*schedule);
  if (training.schedule == Schedule::interleaved)
    take("stages_per_host", training.stages_per_host, limits::layers);
}

void SavedPlan::check(const Scenario& scenario) const {
  const Results& profile = scenario.profiles.at(0);
  const auto refuse = [&](const std::string& what) {
    throw Error(fmt::format("{} was planned for another {} than that of {}; plan again", path_,
                            what, scenario.profile_files[0]));
  };
  yaml::in_file(path_, [&] {
    const yaml::Node& source = root_.section("made_from");
    if (source.items.empty()) return;
    const std::string hash = source.text_or("model_hash", "");
    const auto digests =
        from_yaml<std::map<std::string, std::string>>(source.section("checkpoint"));
    if ((!hash.empty() && hash != profile.settings.model_hash.text()) ||
        (!digests.empty() && digests != profile.settings.checkpoint.value_or({})))
      refuse("model");
    if (source.at("batch_size").as_int(1) != profile.batch_size) refuse("batch size");
    if ((root_.entry("tpot_s") != nullptr) != profile.generation.has_value() ||
        (root_.entry("step_s") != nullptr) != profile.training.has_value())
      refuse("workload");
  });
}

void SavedPlan::restore(Pipeline& pipeline) const {
  yaml::in_file(path_, [&] { pipeline.restore(root_); });
}

}  // namespace shardprof
