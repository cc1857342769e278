#include "orchestrator/report/html_plan.hpp"

#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/plan/workloads/step_view.hpp"
#include "orchestrator/report/html_schedule.hpp"

namespace shardprof::html {
namespace {

double pace_s_of(const DrawnStage& stage) { return std::max(stage.compute_s, stage.transfer_s); }

const DrawnStage& slowest_stage(const DrawnPlan& plan) {
  return *std::ranges::max_element(plan.stages, {}, pace_s_of);
}

double way_round_s(const DrawnPlan& plan) {
  double seconds = 0;
  for (const DrawnStage& stage : plan.stages) seconds += stage.compute_s + stage.transfer_s;
  return seconds;
}

/// It is 0 where the host's memory is not known.
double fullness_of(const DrawnStage& stage) {
  return stage.limit_bytes > 0 ? stage.memory_bytes / *stage.limit_bytes : 0;
}

Markup step_section(const DrawnPlan& plan, int batch_size) {
  const DrawnStep& drawn = plan.step.value();
  Lines lines;
  for (const DrawnStage& stage : plan.stages) {
    const TrainingStage& own = drawn.stages[lines.size()];
    lines.push_back({std::to_string(lines.size() + 1), stage.host, layers_cell(stage.layers),
                     format_seconds(own.work.forward_s), format_seconds(own.work.backward_s),
                     format_seconds(own.work.optimizer_s), format_bytes(stage.memory_bytes),
                     own.recomputes ? "yes" : "no"});
  }
  return section(
      "Plan",
      fmt::format("{}. A step takes {}.{}", step_text(drawn.step, batch_size),
                  format_seconds(drawn.step_s),
                  plan.gain ? " Gain: " + describe_gain(*plan.gain) + "." : ""),
      schedule_plot(drawn) + folded_if_long("stage",
                                            {">Stage", "Host", ">Layers", ">Forward", ">Backward",
                                             ">Optimiser", ">Memory", "Recomputes"},
                                            lines));
}

std::string describe_tokens(const DrawnPlan& plan) {
  const DrawnTokens& tokens = plan.tokens.value();
  const std::string longest =
      tokens.max_context ? fmt::format(" Longest context: {}.", *tokens.max_context) : "";
  if (plan.has_arrivals()) {
    return fmt::format("For up to {} at once.{}", counted(tokens.generation.users, "request"),
                       longest);
  }
  return fmt::format("For {}. First token: {}. Per token: {}. Throughput: {}.{}",
                     to_string(tokens.generation), format_seconds(tokens.cost.ttft_s),
                     format_seconds(tokens.cost.tpot_s),
                     describe_throughput(tokens.cost, tokens.generation), longest);
}

Markup plan_section(const DrawnPlan& plan, const Results& results) {
  const bool has_speed = !results.is_of_stand_in();
  const double slowest_s = pace_s_of(slowest_stage(plan));
  const double latency_s = way_round_s(plan);
  std::vector<std::string> titles{
      ">Stage",    "Host", ">Layers", !has_speed ? ">Load" : plan.tokens ? ">Decode" : ">Compute",
      ">Transfer", "",     ">Memory"};
  if (plan.tokens) titles.insert(titles.end(), {">Cache", ">Limit"});
  Lines lines;
  for (const auto& [host, layers, compute_s, transfer_s, memory_bytes, limit_bytes, cache_bytes] :
       plan.stages) {
    lines.push_back(
        {std::to_string(lines.size() + 1), host, layers_cell(layers),
         has_speed ? format_seconds(compute_s) : fmt::format("{:.0f}%", 100 * compute_s),
         transfer_s > 0 ? format_seconds(transfer_s) : "-",
         share_bar(slowest_s > 0 ? std::max(compute_s, transfer_s) / slowest_s : 0),
         format_bytes(memory_bytes)});
    if (!plan.tokens) continue;
    lines.back().insert(lines.back().end(), {format_bytes(cache_bytes),
                                             limit_bytes ? format_bytes(*limit_bytes) : "-"});
  }
  const std::string figures =
      !has_speed ? "The model's speed is " + describe_stand_in(results) + "."
      : plan.tokens
          ? describe_tokens(plan)
          : fmt::format("The slowest stage takes {}. Throughput: {}. Latency: {}.",
                        format_seconds(slowest_s), throughput_text(results.batch_size / slowest_s),
                        format_seconds(latency_s));
  const char* source = plan.tokens && plan.tokens->lacks_servers_times
                           ? " These are PyTorch's times, and not a server's."
                           : "";
  return section("Plan",
                 figures + source + (plan.gain ? " Gain: " + describe_gain(*plan.gain) + "." : ""),
                 folded_if_long("stage", titles, lines));
}

Markup baseline_tile(const DrawnPlan& plan) {
  const auto share = [](double gain) { return fmt::format("{:+.0f}%", 100 * gain); };
  if (plan.tokens && plan.default_cost) {
    const Generation& asked = plan.tokens->generation;
    return tile(share(plan.default_cost->answer_s(asked) / plan.tokens->cost.answer_s(asked) - 1),
                "for a whole answer, against llama.cpp's default of " +
                    token_rate_text(plan.default_cost->tokens_per_s));
  }
  if (!plan.gain || plan.gain->hosts < 2) return {};
  const Gain& gain = *plan.gain;
  if (!gain.fits) return tile("It fits", "where an even split does not");
  if (!gain.is_within_limits) return tile("Within the limits", "where an even split is not");
  if (!std::isfinite(gain.share)) return {};
  if (gain.share == 0) return tile("The same", "as an even split");
  const bool is_noise = gain.noise && std::abs(gain.share) <= *gain.noise;
  return tile(share(gain.share), std::string("against an even split") +
                                     (is_noise ? ", which is within the profile's noise" : ""));
}

Markup arrival_tiles(const DrawnTokens& tokens) {
  const Latencies& at_rate = tokens.curve.at(tokens.rate);
  const auto latency = [](const char* what, double median_s, double slow_s) {
    return tile(format_seconds(median_s),
                fmt::format("{} at the median, and {} at the 99th percentile", what,
                            format_seconds(slow_s)));
  };
  return tile(requests_text(tokens.rate),
              fmt::format("of at most {}{}", requests_text(tokens.most_rate),
                          tokens.lacks_servers_times ? " in PyTorch" : "")) +
         latency("to the first token", at_rate.ttft_p50_s, at_rate.ttft_p99_s) +
         latency("per token", at_rate.tpot_p50_s, at_rate.tpot_p99_s);
}

Markup plan_tiles(const Results& results, const DrawnPlan& plan) {
  if (results.is_of_stand_in()) return {};
  Markup all;
  if (plan.has_arrivals()) {
    all = arrival_tiles(*plan.tokens);
  } else if (plan.tokens) {
    const TokenCost& cost = plan.tokens->cost;
    const int users = plan.tokens->generation.users;
    all = tile(token_rate_text(cost.tokens_per_s),
               fmt::format("{}{} per token{}",
                           users > 1 ? fmt::format("over all {} users, who each wait ", users) : "",
                           format_seconds(cost.tpot_s),
                           plan.tokens->lacks_servers_times ? " in PyTorch" : "")) +
          tile(format_seconds(cost.ttft_s), "to the first token");
  } else if (plan.step) {
    all = tile(format_seconds(plan.step->step_s), "for a step");
  } else {
    all = tile(throughput_text(results.batch_size / pace_s_of(slowest_stage(plan))),
               fmt::format("in batches of {}", results.batch_size)) +
          tile(format_seconds(way_round_s(plan)), "for one batch to get through");
  }
  return element("div", all + baseline_tile(plan), {{"class", "tiles"}});
}

Markup servers_to_start(const DrawnPlan& plan) {
  if (plan.rpc_servers.empty()) return {};
  Markup all = element("p",
                       "Start these servers first. One that was profiled with --rpc must keep "
                       "its -t and -d, and ADDRESS stands for a host's IP address.");
  for (const auto& [host, command] : plan.rpc_servers)
    all += element("h3", "On " + host) + preformatted(command, "command");
  return all;
}

Markup command_section(const Results& results, const DrawnPlan& plan) {
  Markup after = servers_to_start(plan);
  for (const std::string& advice : plan.notes.advice) after += element("p", advice);
  const auto paste = [&](const std::string& purpose, const std::string& text) {
    return section("Use it", purpose, preformatted(text, "command") + after);
  };
  if (!plan.notes.command.empty()) return paste(plan.notes.purpose, plan.notes.command);
  if (!plan.flags.empty())
    return paste("Give llama.cpp these flags.", join(split(plan.flags, ' '), " ", shell_word));
  if (results.under_llama_cpp()) {
    return section("Use it", "",
                   element("p",
                           "There are no flags yet. Give the address of each other host's "
                           "rpc-server with the key rpc in a cluster file."));
  }
  if (plan.notes.verify_command.empty()) {
    return paste("This is each stage's first and last layer, as --partition takes them.",
                 join(plan.stages, ",", [](const DrawnStage& stage) {
                   return fmt::format("{},{}", stage.layers.first, stage.layers.last);
                 }));
  }
  if (plan.has_arrivals()) {
    return paste(
        "With --format vllm-serve or sglang-serve, plan prints the commands that start a "
        "server. This then measures it against the plan.",
        plan.notes.verify_command + " --server http://127.0.0.1:8000");
  }
  return paste("This runs the plan. With another --format, plan writes it for your own runtime.",
               plan.notes.verify_command);
}

/// The ends are shares of the track.
Markup filling(double from, double to, const char* look) {
  return element("i", {},
                 {{"class", look},
                  {"style", fmt::format("left:{:.2f}%;width:{:.2f}%", 100 * from,
                                        100 * (std::min(to, 1.0) - from))}});
}

Markup device_row(const std::vector<const DrawnStage*>& own, int layers, double largest_bytes) {
  const auto track = [](const Markup& fillings, const std::string& text) {
    return element("div", element("div", fillings, {{"class", "track"}}) + element("small", text));
  };
  Markup held;
  for (const DrawnStage* stage : own) {
    held += filling((stage->layers.first - 1.0) / layers,
                    static_cast<double>(stage->layers.last) / layers, "first");
  }
  const DrawnStage& stage = *std::ranges::max(own, {}, &DrawnStage::memory_bytes);
  const double whole = std::max(stage.limit_bytes.value_or(largest_bytes), 1.0);
  const double cache_from = std::min((stage.memory_bytes - stage.cache_bytes) / whole, 1.0);
  Markup memory = filling(0, cache_from, "third");
  if (stage.cache_bytes > 0) memory += filling(cache_from, stage.memory_bytes / whole, "second");
  const std::string limit = stage.limit_bytes ? fmt::format(" of {} ({:.0f}%)", format_bytes(whole),
                                                            100 * fullness_of(stage))
                                              : "";
  const auto name = [](const DrawnStage* one) { return to_string(one->layers); };
  return element("div",
                 element("b", stage.host) + track(held, join(own, ", ", name)) +
                     track(memory, format_bytes(stage.memory_bytes) + limit),
                 {{"class", "device"}});
}

Markup devices_section(const Results& results, const DrawnPlan& plan) {
  const double largest = std::ranges::max(plan.stages, {}, &DrawnStage::memory_bytes).memory_bytes;
  std::vector<std::string> hosts;
  std::map<std::string, std::vector<const DrawnStage*>> stages;
  for (const DrawnStage& stage : plan.stages) {
    if (!stages.contains(stage.host)) hosts.push_back(stage.host);
    stages[stage.host].push_back(&stage);
  }
  std::vector<std::pair<const char*, const char*>> keys{{"first", "its layers"},
                                                        {"third", "its memory"}};
  if (plan.tokens) keys.emplace_back("second", "the cache");
  Markup rows = legend(keys);
  for (const std::string& host : hosts)
    rows += device_row(stages.at(host), results.layers, largest);
  std::vector<std::string> copies;
  if (plan.replicas > 1)
    copies.push_back(fmt::format("This is one of {} replicas.", plan.replicas));
  if (plan.degree > 1) {
    copies.push_back(fmt::format(
        "Each stage is shared by {} devices, and its memory is that of one.", plan.degree));
  }
  return section("What each device holds", join(copies, " "), rows);
}

std::string describe_pace(const Results& results, const DrawnPlan& plan) {
  if (plan.stages.size() == 1) return "One stage has all the layers, so its speed is the limit.";
  const DrawnStage& slowest = slowest_stage(plan);
  const std::string name =
      fmt::format("stage {}, on {}", &slowest - plan.stages.data() + 1, slowest.host);
  if (results.is_of_stand_in()) return "The most work falls to " + name + ".";
  const char* part = slowest.transfer_s > slowest.compute_s ? "the link from " : "";
  constexpr double nearly = 0.99;
  if (plan.tokens && way_round_s(plan) >= nearly * plan.tokens->cost.tpot_s) {
    return fmt::format("A token passes the stages in turn, and spends longest in {}{}: {} of {}.",
                       part, name, format_seconds(pace_s_of(slowest)),
                       format_seconds(way_round_s(plan)));
  }
  return fmt::format("The slowest part is {}{}, which takes {} for each pass.", part, name,
                     format_seconds(pace_s_of(slowest)));
}

Markup limit_section(const Results& results, const DrawnPlan& plan) {
  const DrawnStage& fullest = *std::ranges::max_element(plan.stages, {}, fullness_of);
  Markup text =
      element("p", plan.notes.limit.empty() ? describe_pace(results, plan) : plan.notes.limit);
  if (fullness_of(fullest) > 0) {
    const bool has_context = plan.tokens && plan.tokens->max_context;
    text +=
        element("p", fmt::format("The fullest device is {}, at {:.0f}% of its memory.{}",
                                 fullest.host, 100 * fullness_of(fullest),
                                 has_context ? fmt::format(" The context can grow to {} tokens.",
                                                           *plan.tokens->max_context)
                                             : ""));
  }
  return section("What limits it", "", text);
}

}  // namespace

std::string plan_heading(const Results& results, const DrawnPlan& plan) {
  return fmt::format("{} in {}: {}", results.model_name, counted(std::ssize(plan.stages), "stage"),
                     plan.has_arrivals() ? "requests that arrive"
                     : plan.tokens       ? to_string(plan.tokens->generation)
                     : results.training  ? "training"
                                         : "forward passes");
}

Markup plan_sections(const Results& results, const DrawnPlan& plan, const Markup& warnings) {
  return plan_tiles(results, plan) + command_section(results, plan) +
         devices_section(results, plan) + limit_section(results, plan) + warnings +
         section("The files that were compared", "", preformatted(plan.notes.choice)) +
         section("The run against the plan", "", preformatted(plan.notes.verification)) +
         (plan.step ? step_section(plan, results.batch_size) : plan_section(plan, results));
}

}  // namespace shardprof::html
