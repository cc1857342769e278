#include "orchestrator/report/drawn_plan.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/workloads/step_view.hpp"

namespace shardprof::html {
namespace {

double signed_number(const yaml::Node& node) {
  const std::optional<double> value = parse_number(node.scalar);
  if (!value) node.reject("a number");
  return value.value_or(0);
}

/// JSON has null for what is infinite.
Gain read_gain(const yaml::Node& even) {
  refuse_misspelt_keys(even, {"partition", "fits", "within_limits", "bottleneck_s", "gain", "noise",
                              "beyond_noise"});
  Gain gain{.hosts = static_cast<int>(split(even.at("partition").as_text(), ',').size() / 2),
            .fits = even.at("fits").as_bool(),
            .share = unlimited};
  if (const yaml::Node* share = even.find("gain")) {
    gain.share = signed_number(*share);
    const char* key = even.find("tpot_s") != nullptr   ? "tpot_s"
                      : even.find("step_s") != nullptr ? "step_s"
                                                       : "bottleneck_s";
    gain.even_s = even.at(key).as_quantity();
  }
  if (const yaml::Node* noise = even.find("noise")) gain.noise = signed_number(*noise);
  if (const yaml::Node* within = even.find("within_limits"))
    gain.is_within_limits = within->as_bool();
  return gain;
}

DrawnTokens read_tokens(const yaml::Node& root, bool has_speed) {
  const auto count = [&](const char* key) {
    return static_cast<int>(root.at(key).as_int(1, limits::tokens));
  };
  const Generation generation{count("prompt"), count("gen"), count("context"), count("users")};
  DrawnTokens tokens{generation};
  if (has_speed) {
    const double tpot_s = root.at("tpot_s").as_quantity();
    tokens.cost = {root.at("ttft_s").as_quantity(), tpot_s, generation.users / tpot_s};
  }
  if (const yaml::Node* longest = root.find("max_context")) tokens.max_context = longest->as_int(0);
  const std::string consumer = root.section("made_from").text_or("cuts_for", "");
  if (counts_blocks(consumer) || root.find("request_rate") != nullptr)
    tokens.lacks_servers_times = root.text_or("times_of", "pytorch") == "pytorch";
  const auto add_point = [&](const yaml::Node& node) {
    const auto number = [&](const char* key) { return node.at(key).as_quantity(); };
    const double rate = number("request_rate");
    tokens.curve[rate] = {number("ttft_p50_s"), number("ttft_p99_s"), number("tpot_p50_s"),
                          number("tpot_p99_s")};
    return rate;
  };
  std::ranges::for_each(root.section("latency_curve").as_list(), add_point);
  if (tokens.curve.empty()) return tokens;
  tokens.rate = add_point(root);
  tokens.most_rate = root.at("requests_per_s").as_quantity();
  return tokens;
}

DrawnStep read_step(const yaml::Node& root) {
  DrawnStep drawn{{read_schedule(root.at("schedule")),
                   static_cast<int>(root.at("microbatches").as_int(1, limits::microbatches)),
                   static_cast<int>(root.at("replicas").as_int(1, limits::hosts))},
                  root.at("step_s").as_quantity()};
  for (const yaml::Node& stage : root.at("stages").as_list()) {
    const auto seconds = [&](const char* key) { return stage.at(key).as_quantity(); };
    drawn.stages.push_back(
        {.work = {seconds("forward_s"), seconds("backward_s"), seconds("all_reduce_s"),
                  seconds("optimizer_s"), seconds("transfer_s"), seconds("gradient_transfer_s")},
         .recomputes = stage.at("recompute").as_bool(),
         .optimizer_start_s = seconds("optimizer_start_s")});
  }
  if (drawn.step.schedule != Schedule::interleaved) return drawn;
  const yaml::Node& each = root.at("stages_per_host");
  drawn.step.stages_per_host = static_cast<int>(each.as_int(1, std::ssize(drawn.stages)));
  const StepShape shape = drawn.step.shape(drawn.stages.size());
  if (shape.stages() != std::ssize(drawn.stages) || shape.microbatches % shape.hosts != 0)
    each.reject("a number that suits the stages and the microbatches");
  return drawn;
}

void read_llama_cpp(const yaml::Node& root, DrawnPlan& plan) {
  plan.flags = root.text_or("flags", "");
  for (const yaml::Node& server : root.section("servers").as_list())
    plan.rpc_servers.emplace_back(server.at("host").as_text(), server.at("command").as_text());
  plan.gain.reset();  // Its default is the baseline.
  if (const yaml::Node& usual = root.section("baseline"); usual.find("tpot_s") != nullptr) {
    const auto number = [&](const char* key) { return usual.at(key).as_quantity(); };
    plan.default_cost = {number("ttft_s"), number("tpot_s"), number("tokens_per_s")};
  }
}

void read_stages(const yaml::Node& root, const Results& results, DrawnPlan& plan) {
  const auto mismatch = [&] {
    return yaml::BadValue(0, "the plan is not one for the " + std::to_string(results.layers) +
                                 " layers of these results");
  };
  int next = 1;
  for (const yaml::Node& stage : root.at("stages").as_list()) {
    const std::int64_t last = stage.at("layer_end").as_int(1);
    if (stage.at("layer_start").as_int(1) != next || last < next || last > results.layers)
      throw mismatch();
    plan.stages.push_back({stage.at("host").as_text(),
                           {next, static_cast<int>(last)},
                           stage.at(results.is_of_stand_in() ? "load" : "compute_s").as_quantity(),
                           stage.at("transfer_s").as_quantity(),
                           stage.at("memory_bytes").as_quantity()});
    DrawnStage& drawn = plan.stages.back();
    next = drawn.layers.last + 1;
    if (plan.tokens) drawn.cache_bytes = stage.at("kv_cache_bytes").as_quantity();
    if (const yaml::Node* headroom = stage.find("headroom_bytes"))
      drawn.limit_bytes = drawn.memory_bytes + signed_number(*headroom);
  }
  if (next != results.layers + 1) throw mismatch();
}

}  // namespace

DrawnPlan parse_plan(const std::string& text, const Results& results) {
  const yaml::Node root = yaml::parse(text);
  if (root.kind != yaml::Node::Kind::map || root.find("stages") == nullptr) {
    throw yaml::BadValue(0, "this is not the output of `shardprof plan --format json`");
  }
  DrawnPlan plan;
  refuse_misspelt_keys(root, {"even_split", "batch_size"});
  if (const yaml::Node* degree = root.find("tensor_parallel")) {
    plan.degree = static_cast<int>(degree->as_int(1, limits::devices));
    if (results.at_degree(plan.degree) == nullptr) degree->reject("a degree that the results have");
  }
  const bool has_speed = !results.is_of_stand_in();
  if (has_speed != (root.find("stand_in") == nullptr))
    throw yaml::BadValue(0, "of the plan and the results, only one is of a quantised model");
  if (const yaml::Node* even = root.find("even_split"); even != nullptr && has_speed)
    plan.gain = read_gain(*even);
  if ((root.entry("tpot_s") != nullptr) != results.generation.has_value()) {
    throw yaml::BadValue(0, "of the plan and the results, only one is for generation");
  }
  if ((root.entry("step_s") != nullptr) != results.training.has_value())
    throw yaml::BadValue(0, "of the plan and the results, only one is for training");
  if (results.training && has_speed) plan.step = read_step(root);
  if (plan.step && plan.gain) plan.gain->hosts /= plan.step->step.stages_per_host;
  if (results.generation) plan.tokens = read_tokens(root, has_speed);
  if (const yaml::Node* batch = root.find("batch_size");
      batch != nullptr && !plan.tokens && batch->as_int(1) != results.batch_size) {
    batch->reject(fmt::format("{}, as in the results", results.batch_size));
  }
  if (const yaml::Node* replicas = root.find("replicas")) {
    plan.replicas = static_cast<int>(
        replicas->as_int(1, plan.tokens ? plan.tokens->generation.users : limits::hosts));
  }
  if (results.under_llama_cpp()) read_llama_cpp(root, plan);
  read_stages(root, results, plan);
  return plan;
}

}  // namespace shardprof::html
