#include "orchestrator/plan/workloads/llama_cpp.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/workloads/generation.hpp"
#include "orchestrator/plan/workloads/llama_choice.hpp"
#include "orchestrator/plan/workloads/served.hpp"
#include "orchestrator/process/llama_cpp.hpp"

namespace shardprof {
namespace {

constexpr std::uint64_t mib = 1 << 20;

/// Returns "0-17, 31" for those indices.
std::string runs_of(const std::set<int>& indices) {
  std::vector<LayerRange> runs;
  for (const int index : indices) {
    if (runs.empty() || runs.back().last + 1 < index) runs.push_back({index});
    runs.back().last = index;
  }
  return join(runs, ", ", layers_cell);
}

class LlamaCppPipeline final : public GenerationPipeline {
 public:
  LlamaCppPipeline(const PlanRequest& asked, Scenario hosts)
      : GenerationPipeline(asked, std::move(hosts)),
        reaches_(llama::arrange_hosts(scenario, {request.reserve_bytes, request.cuts_for})) {
    const std::string& format = request.cuts_for;
    if (!format.empty() && format != llama_cpp_name && format != "layers")
      throw UsageError("these results are of llama.cpp, so they say nothing of " + format);
    if (request.traffic.batch_tokens)
      throw UsageError(
          "--max-batch-tokens is for vLLM and SGLang; for llama.cpp give --ubatch-size");
    Problem& problem = scenario.problem;
    problem.ends = ends_that_keep_caches(scenario);
    refuse_if_unmeasured(problem);
    constexpr int usual_slots = 4;
    const Traffic& traffic = request.traffic;
    if (traffic.sequences || (traffic.any() && !request.generation.users)) {
      request.generation.users =
          traffic.sequences.value_or(std::max(generation().users, usual_slots));
      set_generation(with_users(generation(), *request.generation.users));
    }
    check_users_of_llama_cpp(generation());
    // The CPU that stands beside a profiled device does not count among --stages.
    const int added = scenario.profiles[0].is_accelerated() ? 1 : 0;
    problem.most_stages = std::min(problem.most_stages, llama::most_devices + 1 - added) + added;
    // The embedding stays on the main host.
    for (HostType& type : std::span(problem.types).subspan(1))
      type.capacity.layers[0].overhead_bytes = unlimited;
    is_unproved = true;
  }
  std::unique_ptr<Pipeline> copy() const override {
    return std::make_unique<LlamaCppPipeline>(*this);
  }

  std::map<Capability, std::string> obstacles() const override {
    std::map<Capability, std::string> all = GenerationPipeline::obstacles();
    all.insert(
        {{Capability::emit,
          "llama.cpp takes the whole file, so there is nothing to emit; use --format llama.cpp"},
         {Capability::refine,
          "llama.cpp's layers were measured within whole passes; leave out --refine"},
         {Capability::fleet,
          "llama.cpp reaches other hosts through their rpc-servers; run verify on the "
          "main host alone, without mpirun or srun"},
         {Capability::devices,
          "under llama.cpp the profiles name the devices; leave out --devices"},
         {Capability::libraries, "llama.cpp loads no libraries of operators"}});
    return all;
  }

  // Choosing the plan

  void search() override {
    Generation settled = generation();
    LlamaPlan found = chooser().search(settled);
    set_generation(settled);
    if (request.limits.are_on_tokens() && !request.generation.users &&
        settled.users == llama_most_users)
      notes.emplace_back("the limits may allow more users, but no plan is for more than these");
    baseline_ = chooser_->baseline(settled);
    if (chooser_->is_as_good(*baseline_, found, settled)) found = baseline_->plan.value();
    take(request.fills_stages ? on_every_host(std::move(found)) : std::move(found));
    note_choice(": only one works at a time");
  }

  void adopt(const Stages& stages) override {
    for (const Stage& stage : stages) {
      if ((stage.type == 0) != (stage.layers.first == 1))
        throw UsageError(
            "under llama.cpp the first stage, and no other, is on the main host's CPU");
      if (!parts_shared_cache(scenario, stage.layers.last)) continue;
      throw UsageError(fmt::format(
          "a cut after layer {} parts blocks from the cache that they read, which llama.cpp would "
          "send for every token; cut elsewhere",
          stage.layers.last));
    }
    LlamaPlan found = chooser().complete(stages, generation());
    if (request.is_context_saved && shorten_context(found))
      found = chooser_->complete(stages, generation());
    if (!baseline_) baseline_ = chooser_->baseline(generation());
    take(std::move(found));
  }

  void restore(const yaml::Node& saved) override {
    if (const std::string flags = saved.text_or("flags", ""); !flags.empty())
      take(chooser_->read(plan.stages, flags, generation()));
  }

  // Describing it

  PipelineCost cost(Period period) const override {
    return stage_costs(own_, generation(),
                       chooser_->token_times(own_.placement, generation(), period));
  }
  double objective_s(const Stages& stages) const override {
    const LlamaPlan other = chooser_->estimate(stages, own_, generation());
    return chooser_->cost_of(stages == plan.stages ? own_.placement : other.placement, generation())
        .answer_s(generation());
  }
  std::string objective_name() const override { return "time for an answer"; }

  EvenSplit even_split() const override {
    const LlamaPlan even =
        chooser_->estimate(split_evenly(scenario.problem, plan.stages), own_, generation());
    const llama::RelayTimes times = chooser_->token_times(even.placement, generation());
    return even_split_with(even.placement.stages, stage_costs(even, generation(), times),
                           times.total_s, chooser_->judge(even, generation()).excess == 0);
  }

  Json stage_values(std::size_t stage, const StageCost& cost) const override {
    const std::size_t host = plan.stages[stage].type;
    const llama::HostMemory memory = chooser_->memories_of(own_, generation())[host];
    double expert_bytes = 0;
    for (std::size_t i = 0; i < cluster().experts.size(); ++i)
      expert_bytes += own_.placement.experts[i] == host ? cluster().experts[i].bytes : 0;
    return {{"device", llama::Devices(cluster(), plan.stages).name_of.at(host)},
            {"weights_bytes", whole_bytes(memory.weights_bytes)},
            {"expert_bytes", whole_bytes(expert_bytes)},
            {"kv_cache_bytes", whole_bytes(cost.cache_bytes)},
            {"compute_buffer_bytes", whole_bytes(memory.buffer_bytes)}};
  }

  SummaryLines room() const override {
    SummaryLines all = GenerationPipeline::room();
    const std::string experts = describe_experts();
    all.insert(all.begin(), {{experts.empty() ? "" : "Experts", experts},
                             {"Memory",
                              describe_memory(),
                              {{"memory_from", own_.obstacle.empty() ? "dry run" : "estimate"}}}});
    return all;
  }

  SummaryLines gain() const override {
    const llama::RunSettings& settings = own_.placement.settings;
    const std::string obstacle = obstacle_to_flags(plan.stages);
    const Json baseline = baseline_values();
    SummaryLines all{
        {.values = GenerationPipeline::gain().front().values},
        {"Gain", describe_speed(), {{"baseline", baseline}}},
        {is_default() || baseline["flags"].is_null() ? "" : "Default",
         baseline["flags"].is_null() ? ""
                                     : join(llama::words_of(baseline["flags"]), " ", shell_word)},
        {"Flags",
         obstacle.empty() ? join(server_flags(own_), " ", shell_word)
                          : "none yet: " + printable(obstacle),
         {{"flags", flags_json(own_)},
          {"prompt_cache_bytes", prompt_cache_bytes(own_)},
          {"flash_attention", settings.flash_attention},
          {"ubatch_size", settings.micro_batch},
          {"servers", servers_json()}}}};
    for (const std::string& server : describe_servers()) all.push_back({"Server", server});
    return all;
  }

  Json intervals(const Problem& /*problem*/) const override {
    const Problem prefill = problem_at(narrowed_to(scenario.problem, plan.stages),
                                       Workload::prefill(generation().prompt));
    const auto interval = [&](const Problem& problem, const TimeIn& time_in) {
      return interval_json(interval_of(problem, plan.stages, time_in));
    };
    return {
        {"bottleneck_interval_s",
         interval(scenario.problem, [&](Period period) { return cost(period).bottleneck_s(); })},
        {"ttft_interval_s",
         interval(prefill,
                  [&](Period period) {
                    return generation().users *
                           chooser_->prompt_times(own_.placement, generation(), period).total_s;
                  })},
        {"tpot_interval_s",
         interval(scenario.problem, [&](Period period) { return cost(period).latency_s; })}};
  }

  ConsumerPlan for_consumer(const std::string& format) const override {
    if (format != llama_cpp_name) return GenerationPipeline::for_consumer(format);
    ConsumerPlan given{.text = join(run().server_flags, " ") + "\n", .notes = {describe_speed()}};
    if (!own_.obstacle.empty()) given.notes.push_back("the memory is " + describe_memory());
    for (const std::string& server : describe_servers()) given.notes.push_back("start " + server);
    return given;
  }

  std::vector<std::string> warnings() const override {
    std::vector<std::string> warnings = GenerationPipeline::warnings();
    const Recorded<std::string>& build = scenario.profiles[0].system.llama_cpp;
    for (const Stage& stage : plan.stages) {
      const llama::Host& host = cluster().hosts[stage.type];
      const Results& profile = scenario.profiles[stage.type];
      if (host.has_unused_link) {
        warnings.push_back(
            stage.host +
            " has a link but no address, so it is a GPU of the main host and its link is not used; "
            "if it is on another computer, give the key `rpc` in a cluster file its address");
      }
      if (profile.system.llama_cpp.text() != build.text()) {
        warnings.push_back(
            fmt::format("{} was profiled with another llama.cpp ({}) than the main host ({}); they "
                        "must run the same",
                        stage.host, profile.system.llama_cpp.text(), build.text()));
      }
      if (host.served_device == "CPU" && !profile.runtime.llama_cpp) {
        warnings.push_back(
            "a server does not repack its weights, and the profile of " + stage.host +
            " has not tried that, so it may be slower; profile it again with --force");
      }
    }
    std::ranges::copy(warnings_of_free_memory(), std::back_inserter(warnings));
    const llama::Company company(cluster(), plan.stages, own_.placement.settings);
    if (company.lender > 0 && !cluster().hosts[company.lender].is_tried &&
        plan.stages[0].layers.size() > 1) {
      warnings.emplace_back(
          "llama.cpp lends a GPU to the CPU's blocks for a long prompt, which its profile has not "
          "tried, so the first token may be off; profile it again with --force");
    }
    if (baseline_->flags.find(" -ot ") != std::string::npos && cluster().experts.empty()) {
      warnings.emplace_back(
          "a profile does not time the experts apart from their blocks, so llama.cpp's default may "
          "well be quicker than this plan; profile again with --force");
    }
    return warnings;
  }

  // Running it. The stages share a process, so llama.cpp's buffers take the place of their peaks.

  std::unique_ptr<Pipeline> runtimes_own() const override {
    if (baseline_->is_imitated || is_default() || !is_default_predictable()) return nullptr;
    auto other = std::make_unique<LlamaCppPipeline>(*this);
    other->take(*baseline_->plan);
    return other;
  }

  Figures predict(const Problem& /*as_run*/, Period period) const override {
    const llama::RelayTimes token = chooser_->token_times(own_.placement, generation(), period);
    const llama::RelayTimes prompt = chooser_->prompt_times(own_.placement, generation(), period);
    const llama::Memories memories = chooser_->memories_of(own_, generation());
    Figures figures{{"bottleneck_s", cost(period).bottleneck_s()}};
    for (const auto& [host, name, layers] : plan.stages) {
      // A stage's transfers cannot be timed apart from it.
      figures["stages"].push_back(
          {{"layer_start", layers.first},
           {"layer_end", layers.last},
           {"time_s", token.compute_s[host] + token.arrival_s[host]},
           {"prefill_s", prompt.compute_s[host] + prompt.arrival_s[host]},
           {"kv_cache_bytes", whole_bytes(memories[host].cache_bytes)},
           {"weights_bytes", whole_bytes(memories[host].weights_bytes)},
           {"compute_buffer_bytes", whole_bytes(memories[host].buffer_bytes)}});
    }
    add_token_figures(figures, generation().users * prompt.total_s, token.total_s);
    return figures;
  }

  Figures measure(const Streams& rounds) const override {
    Figures figures = GenerationPipeline::measure(rounds);
    for (std::size_t i = 0; i < plan.stages.size(); ++i) {
      figures["stages"][i].erase("peak_rss_bytes");
      figures["stages"][i].update(Json(rounds[0][i].sizes));
    }
    return figures;
  }

  SummaryLine outcome(int timed, const Figures& /*measured*/, const Json& /*checked*/,
                      const std::string& match) const override {
    const std::string flags = join(run().server_flags, " ");
    std::string text = fmt::format(
        "llama-server has timed the conversations in {}. Their tokens {} those of the CPU alone.\n"
        "llama.cpp has put every layer on the planned device, with {}\n",
        counted(timed, "run"), match, flags);
    if (is_default()) {
      text += "These are the flags of llama.cpp's own default.\n";
    } else if (!runtimes_own()) {
      text += "llama.cpp's own default was not run, as it could not be tried on these hosts.\n";
    }
    return {.text = text, .values = {{"groups", 1}, {"flags", flags}}};
  }
  std::string describe_mismatch() const override {
    return "llama-server's tokens do not match those of the CPU alone";
  }

  int longest_context() { return chooser().longest_context(generation()); }

  LlamaRun run() const {
    if (const std::string obstacle = obstacle_to_flags(plan.stages); !obstacle.empty())
      throw UsageError(obstacle);
    LlamaRun all{flags_of(cluster(), own_.placement, generation()), server_flags(own_),
                 own_.placement.settings.threads};
    const llama::Devices devices(cluster(), plan.stages);
    for (const Stage& stage : plan.stages)
      all.devices.push_back({devices.name_of.at(stage.type), cluster().hosts[stage.type].rpc});
    for (std::size_t i = 0; i < cluster().experts.size(); ++i) {
      const auto& [layer, name, bytes] = cluster().experts[i];
      const auto stage = std::ranges::find(plan.stages, own_.placement.experts[i], &Stage::type);
      all.experts.push_back({layer + 1, fmt::format("blk.{}.{}", layer - 1, name),
                             bytes / cluster().layers[layer].expert_bytes,
                             static_cast<std::size_t>(stage - plan.stages.begin())});
    }
    return all;
  }

 private:
  /// It is made when it is first needed, as the hosts' memory may be shared out until then.
  LlamaChooser& chooser() {
    if (!chooser_) chooser_.emplace(scenario, reaches_, request, generation());
    return *chooser_;
  }
  const llama::Cluster& cluster() const { return chooser_->cluster(); }

  void take(LlamaPlan chosen) {
    own_ = std::move(chosen);
    plan = {own_.placement.stages};
    if (!unsettled_) unsettled_ = std::make_shared<const Scenario>(scenario);
    scenario = llama::attending(*unsettled_, own_.placement.settings.flash_attention).value();
    complete(1);
    scenario.as_profiled = scenario.problem;
  }

  /// `verify` runs as many stages as it is given, if they fit.
  LlamaPlan on_every_host(LlamaPlan best) {
    const Stages even = split_evenly(scenario.problem, best.placement.stages);
    if (even.size() <= best.placement.stages.size()) return best;
    LlamaPlan wider = chooser_->complete(even, generation());
    if (!chooser_->judge(wider, generation()).is_allowed()) return best;
    notes.push_back(describe_more_stages(even, best.placement.stages));
    return wider;
  }

  /// A saved plan's context may fill the main host, which has less memory free than it has in all.
  bool shorten_context(const LlamaPlan& found) {
    Generation asked = generation();
    const int longest = longest_where(asked.context, [&](int length) {
      return chooser_->memories_of(found, with_context(asked, length))[0].bytes() <=
             request.most_main_bytes;
    });
    if (longest == asked.context || longest < asked.prompt + asked.gen) return false;
    notes.push_back(fmt::format(
        "checking the tokens takes memory too, so the run has a context of {}", longest));
    asked.context = longest;
    set_generation(asked);
    return true;
  }

  PipelineCost stage_costs(const LlamaPlan& one, const Generation& generation,
                           const llama::RelayTimes& times) const {
    const llama::Memories memories = chooser_->memories_of(one, generation);
    PipelineCost all{.latency_s = times.total_s,
                     .fits = lacking_bytes(cluster(), one.placement, memories) == 0};
    for (const Stage& stage : one.placement.stages) {
      const llama::Host& host = cluster().hosts[stage.type];
      const double bytes = memories[stage.type].bytes() + host.runtime_bytes;
      all.stages.push_back({.compute_s = times.compute_s[stage.type],
                            .transfer_s = times.link_s[stage.type],
                            .memory_bytes = bytes,
                            .headroom_bytes = host.memory_bytes - bytes,
                            .cache_bytes = memories[stage.type].cache_bytes});
      if (all.stages.back().time_s() > all.bottleneck_s()) all.slowest = all.stages.size() - 1;
    }
    return all;
  }

  PipelineCost token_stages(const Generation& generation) const override {
    return stage_costs(own_, generation, chooser_->token_times(own_.placement, generation));
  }
  PipelineCost prompt_stages() const override {
    return stage_costs(own_, generation(), chooser_->prompt_times(own_.placement, generation()));
  }
  TokenCost token_times(const Generation& generation) const override {
    return chooser_->cost_of(own_.placement, generation);
  }
  double loaded_token_s() const override {
    return chooser_->token_times(own_.placement, at_full_context(generation())).total_s +
           prompts_per_token(generation()) *
               chooser_->prompt_times(own_.placement, generation()).total_s;
  }

  /// Each of llama-server's slots has its own context, and its prompt a pass of its own. The
  /// devices take turns.
  Server server_on(const Stages& /*stages*/, bool wants_times) const override {
    Server server{.sequences = generation().users, .batch_tokens = usual_batch_tokens};
    server.cache.holds_context = true;
    const auto pass = [&](const Workload& workload) {
      const auto context = static_cast<int>(workload.context);
      const llama::RelayTimes times =
          workload.kind == Workload::Kind::prefill
              ? chooser_->prompt_times(own_.placement, {.prompt = context})
              : chooser_->token_times(own_.placement,
                                      {context - 1, 1, context, static_cast<int>(workload.batch)});
      return std::vector<double>{times.total_s, 0};
    };
    if (wants_times)
      server.times = {pass, server.sequences, generation().context,
                      largest_measured_batch(scenario), false};
    return server;
  }

  /// llama.cpp's buffers are measured up to the model's longest context. A dry run needs no profile
  /// of the context at all.
  int needed_context() const override {
    const Generation& asked = generation();
    return asked.is_context_given && !request.is_context_saved && !own_.obstacle.empty()
               ? asked.context
               : asked.prompt + asked.gen;
  }

  std::vector<std::string> warnings_of_free_memory() const {
    constexpr double notable_share = 0.05;
    const llama::Memories memories = chooser_->memories_of(own_, generation());
    std::vector<std::string> all;
    for (std::size_t index = 1; index < cluster().hosts.size(); ++index) {
      const llama::Host& host = cluster().hosts[index];
      if (host.taken_bytes > notable_share * host.memory_bytes) {
        all.push_back(fmt::format(
            "{} has {} less free than when it was profiled, so the plan does without that; stop "
            "what uses it and plan again, or state its memory",
            host.name, format_bytes(host.taken_bytes)));
      } else if (memories[index].bytes() > host.free_bytes) {
        all.push_back(fmt::format(
            "these flags would not load now, as they take {} of {}, which has less free than the "
            "memory that you have stated",
            format_bytes(memories[index].bytes()), host.name));
      }
    }
    return all;
  }

  /// Returns what the main host has left for llama-server to keep earlier prompts in.
  std::uint64_t prompt_cache_bytes(const LlamaPlan& one) const {
    constexpr double servers_default_mib = 8192;
    const llama::Host& main = cluster().hosts[0];
    double room_bytes = main.memory_bytes - main.runtime_bytes;
    // A run keeps no prompts, and must have the very flags of its plan.
    if (!request.will_run) room_bytes = std::min(room_bytes, request.most_main_bytes);
    const double free_bytes = room_bytes - chooser_->memories_of(one, generation())[0].bytes();
    return whole_bytes(std::clamp(std::floor(free_bytes / mib), 0.0, servers_default_mib) * mib);
  }

  /// Says why those stages have no flags yet, such as an unknown address. It is empty if they have.
  std::string obstacle_to_flags(const Stages& stages) const {
    std::vector<std::string> unknown;
    for (const Stage& stage : stages) {
      if (reaches_[stage.type].rpc == unknown_rpc_address) unknown.push_back(stage.host);
    }
    if (unknown.empty()) return "";
    return "llama.cpp reaches " + join(unknown, ", ") +
           " through an rpc-server; give its address with the key `rpc` in a cluster file";
  }

  std::vector<std::string> server_flags(const LlamaPlan& one) const {
    std::vector<std::string> flags = flags_of(cluster(), one.placement, generation());
    flags.insert(flags.end(), {"--cache-ram", std::to_string(prompt_cache_bytes(one) / mib)});
    return flags;
  }
  Json flags_json(const LlamaPlan& one) const {
    return obstacle_to_flags(one.placement.stages).empty() ? Json(join(server_flags(one), " "))
                                                           : Json();
  }

  /// A server takes half of its cores unless it is told otherwise, and may take another device.
  std::string server_command(std::size_t index) const {
    const llama::Host& host = cluster().hosts[index];
    const std::size_t colon = host.rpc.rfind(':');
    const std::string name = host.rpc.substr(0, colon);
    // It listens only on an address in numbers.
    const bool is_number = name.find_first_not_of("0123456789.") == std::string::npos;
    std::string command = fmt::format("{} -H {} -p {}", rpc_server_name(),
                                      is_number             ? name
                                      : name == "localhost" ? "127.0.0.1"
                                                            : "ADDRESS",
                                      host.rpc.substr(colon + 1));
    if (host.served_device.empty()) return command;
    return fmt::format("{} -t {} -d {}", command, chooser_->server_threads(index),
                       host.served_device);
  }

  Json servers_json() const {
    Json all = Json::array();
    for (const Stage& stage : plan.stages) {
      const std::string& address = reaches_[stage.type].rpc;
      if (address.empty() || address == unknown_rpc_address) continue;
      all.push_back(
          {{"host", stage.host}, {"address", address}, {"command", server_command(stage.type)}});
    }
    return all;
  }

  std::vector<std::string> describe_servers() const {
    std::vector<std::string> lines;
    for (const Json& server : servers_json()) {
      const std::string command = server["command"];
      lines.push_back(printable(fmt::format(
          "on {}: {}{}{}", server["host"].get<std::string>(), command,
          command.find(" -d ") == std::string::npos
              ? ", with the -t and -d that it was profiled with"
              : "",
          command.find("ADDRESS") != std::string::npos ? "; ADDRESS is its IP address" : "")));
    }
    return lines;
  }

  std::string describe_memory() const {
    return own_.obstacle.empty() ? "from llama.cpp's own dry run of these flags"
                                 : printable("estimated, since " + own_.obstacle);
  }

  /// It is empty if all experts are with their blocks.
  std::string describe_experts() const {
    const std::vector<std::size_t> own = llama::hosts_of_layers(plan.stages);
    std::map<std::size_t, std::pair<std::set<int>, double>> moved;
    for (std::size_t i = 0; i < cluster().experts.size(); ++i) {
      const llama::ExpertTensor& tensor = cluster().experts[i];
      const std::size_t host = own_.placement.experts[i];
      if (host == own[tensor.layer]) continue;
      moved[host].first.insert(tensor.layer - 1);
      moved[host].second += tensor.bytes;
    }
    return join(moved, "; ", [&](const auto& entry) {
      const auto& [blocks, bytes] = entry.second;
      return fmt::format("{} also holds {} of the experts of {} {}",
                         printable(cluster().hosts[entry.first].name), format_bytes(bytes),
                         blocks.size() > 1 ? "blocks" : "block", runs_of(blocks));
    });
  }

  bool is_default() const {
    return baseline_->plan && baseline_->plan->placement == own_.placement;
  }

  bool parts_cache(const LlamaPlan& one) const {
    return std::ranges::any_of(one.placement.stages, [&](const Stage& stage) {
      return parts_shared_cache(scenario, stage.layers.last);
    });
  }
  /// llama.cpp fits its own choice without the allowances that a plan keeps.
  bool default_fits() const {
    const LlamaPlan& own = baseline_->plan.value();
    const auto devices = static_cast<double>(own.placement.stages.size() - 1);
    return chooser_->judge(own, generation()).lacking_bytes <=
           (baseline_->is_imitated ? 0 : devices * allowance_bytes(cluster(), own.placement));
  }
  bool is_default_predictable() const {
    return baseline_->plan && default_fits() && !parts_cache(*baseline_->plan);
  }

  Json baseline_values() const {
    Json values{{"from", baseline_->is_imitated ? "estimate" : "llama.cpp"},
                {"flags", baseline_->flags},
                {"is_the_plan", is_default()}};
    for (const char* key : {"partition", "fits", "ttft_s", "tpot_s", "tokens_per_s"}) values[key];
    if (!baseline_->plan) return values;
    const LlamaPlan& own = *baseline_->plan;
    values.update({{"flags", flags_json(own)},
                   {"partition", partition_text(own.placement.stages)},
                   {"fits", default_fits()}});
    if (!is_default_predictable()) return values;
    const TokenCost cost = chooser_->cost_of(own.placement, generation());
    values.update(
        {{"ttft_s", cost.ttft_s}, {"tpot_s", cost.tpot_s}, {"tokens_per_s", cost.tokens_per_s}});
    return values;
  }

  /// Sets the plan's speed beside that of llama.cpp's default.
  std::string describe_speed() const {
    const auto speed_of = [](const TokenCost& cost) {
      return token_rate_text(cost.tokens_per_s) + " after " + format_seconds(cost.ttft_s);
    };
    const TokenCost cost = token_times(generation());
    const std::string start =
        fmt::format("{} for a prompt of {}; llama.cpp's own default{} ", speed_of(cost),
                    generation().prompt, baseline_->is_imitated ? ", as we estimate it," : "");
    if (is_default()) return start + "is as fast as any plan, so these are its flags";
    if (!baseline_->plan) return start + "cannot be predicted from these profiles";
    const LlamaPlan& own = *baseline_->plan;
    if (!default_fits()) return start + "does not fit, or was not measured";
    if (parts_cache(own)) return start + "would send a cache between devices for every token";
    const TokenCost usual = chooser_->cost_of(own.placement, generation());
    const double longer = usual.answer_s(generation()) / cost.answer_s(generation()) - 1;
    return start + fmt::format("gives {}, and takes {:.1f}% {} for this answer", speed_of(usual),
                               100 * std::abs(longer), longer >= 0 ? "longer" : "less time");
  }

  std::vector<llama::Reach> reaches_;          // There is one for each type.
  std::shared_ptr<const Scenario> unsettled_;  // It still has both kinds of attention.
  std::optional<LlamaChooser> chooser_;
  LlamaPlan own_;
  std::optional<LlamaBaseline> baseline_;
};

}  // namespace

std::unique_ptr<Pipeline> llama_cpp_pipeline(const PlanRequest& request, Scenario scenario) {
  return std::make_unique<LlamaCppPipeline>(request, std::move(scenario));
}

int longest_llama_context(Pipeline& pipeline) {
  return dynamic_cast<LlamaCppPipeline&>(pipeline).longest_context();
}

LlamaRun llama_run_of(const Pipeline& pipeline) {
  return dynamic_cast<const LlamaCppPipeline&>(pipeline).run();
}

}  // namespace shardprof
