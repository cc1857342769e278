#include "orchestrator/plan/workloads/llama_cpp.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <numeric>

#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/workloads/generation.hpp"
#include "orchestrator/plan/workloads/llama_hosts.hpp"
#include "orchestrator/results/corrections.hpp"

namespace shardprof {
namespace {

constexpr std::uint64_t mib = 1 << 20;

/// Returns the scenario with flash attention or without. It is empty if a profile lacks it.
std::optional<Scenario> attending(Scenario scenario, bool flash_attention) {
  for (std::size_t type = 0; type < scenario.profiles.size(); ++type) {
    Results& profile = scenario.profiles[type];
    profile = with_attention(std::move(profile), flash_attention);
    if ((profile.llama_settings().flash_attention == "on") != flash_attention) return std::nullopt;
    const Results corrected = as_in_stages(profile);
    for (const auto& [range, row] : corrected.layer_rows) {
      for (Problem* problem : {&scenario.problem, &scenario.as_profiled}) {
        LayerCost& cost = problem->types[type].capacity.layers[range.first - 1];
        cost.curves = Curves::of(row, corrected);
        cost.variation = variation_of(row.samples);
        cost.prefill_variation = prefill_variation_of(row, corrected);
      }
    }
  }
  return scenario;
}

class LlamaCppPipeline final : public GenerationPipeline {
 public:
  LlamaCppPipeline(const PlanRequest& asked, Scenario hosts)
      : GenerationPipeline(asked, std::move(hosts)),
        hosts_(arrange_for_llama_cpp(scenario, {request.reserve_bytes, request.cuts_for})) {
    const std::string& format = request.cuts_for;
    if (!format.empty() && format != llama_cpp_name && format != "layers")
      throw UsageError("these results are of llama.cpp, so they say nothing of " + format);
    Problem& problem = scenario.problem;
    problem.ends = ends_that_keep_caches(scenario);
    refuse_if_unmeasured(problem);
    check_users_of_llama_cpp(generation());
    // The CPU that stands beside a profiled device does not count among --stages.
    const int added = scenario.profiles[0].is_accelerated() ? 1 : 0;
    problem.most_stages = std::min(problem.most_stages, most_llama_devices + 1 - added) + added;
    // The embedding stays on the main host.
    for (HostType& type : std::span(problem.types).subspan(1))
      type.capacity.layers[0].overhead_bytes = unlimited;
    scenario.as_profiled = problem;
    settle_attention();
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

  void search() override {
    if (!generation().is_context_given && !request.limits.are_on_tokens())
      set_context(least_useful_context());
    GenerationPipeline::search();
  }

  void adopt(const Stages& stages) override {
    for (const Stage& stage : stages) {
      if (!parts_shared_cache(scenario, stage.layers.last)) continue;
      throw UsageError(fmt::format(
          "a cut after layer {} parts blocks from the cache that they read, which llama.cpp would "
          "send for every token; cut elsewhere",
          stage.layers.last));
    }
    if (request.is_context_saved) shorten_context(stages);
    GenerationPipeline::adopt(stages);
  }

  Json stage_values(std::size_t stage, const StageCost& cost) const override {
    Json values = GenerationPipeline::stage_values(stage, cost);
    values["device"] = stage == 0 ? "cpu" : offloaded(plan.stages).devices[stage - 1];
    return values;
  }

  SummaryLines gain() const override {
    const auto flags_json = [&](const Stages& stages) {
      return obstacle_to_flags(stages).empty() ? Json(flags(stages)) : Json();
    };
    const Stages own = split_by_memory(scenario, hosts_);
    Json split{{"partition", partition_text(own)},
               {"flags", flags_json(own)},
               {"fits", cost_of(scenario.problem, own).fits}};
    if (can_be_predicted(own)) {
      const TokenCost cost = cost_of_tokens(own);
      split.update(
          {{"ttft_s", cost.ttft_s}, {"tpot_s", cost.tpot_s}, {"tokens_per_s", cost.tokens_per_s}});
    }
    const std::string obstacle = obstacle_to_flags(plan.stages);
    return {{.values = GenerationPipeline::gain().front().values},
            {"Gain", describe_speed(), {{"split_by_memory", split}}},
            {"Flags",
             obstacle.empty() ? flags(plan.stages) : "none yet: " + printable(obstacle),
             {{"flags", flags_json(plan.stages)},
              {"prompt_cache_bytes", prompt_cache_bytes(plan.stages)},
              {"flash_attention", scenario.profiles[0].llama_settings().flash_attention == "on"}}}};
  }

  ConsumerPlan for_consumer(const std::string& format) const override {
    if (format != llama_cpp_name) return GenerationPipeline::for_consumer(format);
    return {.text = flags(plan.stages) + "\n", .notes = {describe_speed()}};
  }

  std::vector<std::string> warnings() const override {
    const Stages& stages = plan.stages;
    std::vector<std::string> warnings = GenerationPipeline::warnings();
    const Offloaded others = offloaded(stages);
    const Recorded<std::string>& build = scenario.profiles[0].system.llama_cpp;
    for (const Stage& stage : stages) {
      if (hosts_[stage.type].has_unused_link) {
        warnings.push_back(
            stage.host +
            " has a link but no address, so it is a GPU of the main host and its link is not used; "
            "if it is on another computer, give the key `rpc` in a cluster file its address");
      }
      if (const auto& own = scenario.profiles[stage.type].system.llama_cpp;
          own.text() != build.text()) {
        warnings.push_back(
            fmt::format("{} was profiled with another llama.cpp ({}) than the main host ({}); they "
                        "must run the same",
                        stage.host, own.text(), build.text()));
      }
    }
    if (stages[0].layers.size() > 1 && others.servers.size() < others.devices.size()) {
      warnings.emplace_back(
          "llama.cpp lends a GPU to the CPU's blocks for a long prompt, so the first token may "
          "come "
          "sooner than predicted");
    }
    return warnings;
  }

  // The stages share a process, so llama.cpp's buffers take the place of their peaks.

  Figures predict(const Problem& as_run, Period period) const override {
    Figures figures = GenerationPipeline::predict(as_run, period);
    const Serving serving(as_run, generation(), 1);
    for (std::size_t i = 0; i < plan.stages.size(); ++i) {
      const StageModel model = model_of(serving.step(), plan.stages[i]);
      figures["stages"][i]["time_s"] = model.compute_s();  // Its transfers cannot be timed apart.
      set_buffers(figures["stages"][i], model.weights_bytes(),
                  whole_bytes(model.largest_pass_bytes()));
    }
    return figures;
  }

  Figures measure(const Streams& rounds) const override {
    Figures figures = GenerationPipeline::measure(rounds);
    for (std::size_t i = 0; i < plan.stages.size(); ++i)
      set_buffers(figures["stages"][i], rounds[0][i].weights_bytes, rounds[0][i].compute_bytes);
    return figures;
  }

  SummaryLine outcome(int timed, const Figures& measured, const Json& checked,
                      const std::string& match) const override {
    SummaryLine found = GenerationPipeline::outcome(timed, measured, checked, match);
    found.text +=
        "llama.cpp has put every layer on the planned device, with " + flags(plan.stages) + "\n";
    found.values["flags"] = flags(plan.stages);
    return found;
  }

  Offloaded offloaded(const Stages& stages) const {
    Offloaded all;
    for (const Stage& stage : std::span(stages).subspan(1)) {
      const LlamaHost& host = hosts_[stage.type];
      all.devices.push_back(host.rpc.empty() ? host.device
                                             : fmt::format("RPC{}", all.servers.size()));
      all.layers.push_back(stage.layers.size());
      all.addresses.push_back(host.rpc);
      if (!host.rpc.empty()) all.servers.push_back(host.rpc);
    }
    return all;
  }

  /// Says why those stages have no flags yet, such as an unknown address. It is empty if they have.
  std::string obstacle_to_flags(const Stages& stages) const {
    std::vector<std::string> unknown;
    for (const Stage& stage : stages) {
      const LlamaHost& host = hosts_[stage.type];
      if (host.rpc == unknown_rpc_address) unknown.push_back(stage.host);
    }
    if (unknown.empty()) return "";
    return "llama.cpp reaches " + join(unknown, ", ") +
           " through an rpc-server; give its address with the key `rpc` in a cluster file";
  }

 private:
  int users_allowed() const override { return llama_most_users; }

  /// The variants are with flash attention and without, as far as all the profiles allow.
  std::vector<Scenario> variants() const override {
    std::vector<Scenario> all;
    for (const bool flash_attention : {true, false}) {
      if (auto one = attending(scenario, flash_attention)) all.push_back(std::move(*one));
    }
    return all;
  }

  void settle_attention() {
    if (!request.flash_attention) {
      if (!variants().empty()) return;
      throw Error(
          "some profiles have flash attention only on, and others only off, but llama.cpp "
          "has one setting for all; profile them alike");
    }
    std::optional<Scenario> settled = attending(scenario, *request.flash_attention);
    if (!settled) {
      throw UsageError(
          fmt::format("a profile lacks flash attention {0}; profile with --flash-attn {0}",
                      *request.flash_attention ? "on" : "off"));
    }
    scenario = std::move(*settled);
  }

  /// Like llama.cpp's own `--fit`, a plan with no stated context keeps room for 4,096 tokens before
  /// it puts more layers on the quicker devices.
  int least_useful_context() const {
    constexpr int useful = 4096;
    const auto most = static_cast<int>(tokens_kept(useful, generation().positions));
    int context = generation().context;
    for (const Scenario& variant : variants()) {
      context = std::max(
          context, longest_where(most, [&](int length) {
            return fits_with(
                with_smallest_groups(variant.problem, with_context(generation(), length)), 0);
          }));
    }
    return context;
  }

  /// It takes the longest for which the plan has room and keeps within the limits, up to the
  /// model's.
  void extend_context(const Grouped& found) override {
    if (generation().is_context_given) return;
    const Stages& stages = found.plan.stages;
    const auto passes = [&](int length) {
      const Generation longer = with_context(generation(), length);
      const PipelineCost cost = serving_cost(scenario.problem, longer, found.groups, stages);
      return cost.fits && cost.stages[0].memory_bytes <= request.most_main_bytes &&
             is_within(scenario.problem, longer, request.limits, found.groups, stages);
    };
    const auto most =
        static_cast<int>(std::min<std::int64_t>(generation().positions, limits::tokens));
    set_context(std::max(longest_where(most, passes), generation().context));
  }

  /// A plan's context may fill the main host, but a run needs room there to check its tokens too.
  void shorten_context(const Stages& stages) {
    const Generation& asked = generation();
    const int longest = longest_where(asked.context, [&](int length) {
      return serving_cost(scenario.problem, with_context(asked, length), 1, stages)
                 .stages[0]
                 .memory_bytes <= request.most_main_bytes;
    });
    if (longest == asked.context || longest < asked.prompt + asked.gen) return;
    notes.push_back(fmt::format(
        "checking the tokens takes memory too, so the run has a context of {}", longest));
    set_context(longest);
  }

  /// llama.cpp's buffers are measured up to the model's longest context.
  int needed_context() const override {
    const Generation& asked = generation();
    return asked.is_context_given && !request.is_context_saved ? asked.context
                                                               : asked.prompt + asked.gen;
  }

  static void set_buffers(Figures& stage, std::uint64_t weights_bytes,
                          std::uint64_t compute_bytes) {
    for (const char* key : {"peak_rss_bytes", "peak_device_bytes", "device_bytes_from"})
      stage.erase(key);
    stage.update({{"weights_bytes", weights_bytes}, {"compute_buffer_bytes", compute_bytes}});
  }

  /// Returns what the main host has left for llama-server to keep earlier prompts in.
  std::uint64_t prompt_cache_bytes(const Stages& stages) const {
    constexpr double servers_default_mib = 8192;
    const double free_bytes = cost_of(scenario.problem, stages).stages.at(0).headroom_bytes;
    return whole_bytes(std::clamp(std::floor(free_bytes / mib), 0.0, servers_default_mib) * mib);
  }

  /// It is false if the stages do not fit, or would send a block's cache from one device to
  /// another.
  bool can_be_predicted(const Stages& stages) const {
    const auto parts_cache = [&](const Stage& one) {
      return parts_shared_cache(scenario, one.layers.last);
    };
    return cost_of(scenario.problem, stages).fits && std::ranges::none_of(stages, parts_cache);
  }

  /// Throws `UsageError` if there is an obstacle to them.
  std::string flags(const Stages& stages) const {
    if (const std::string obstacle = obstacle_to_flags(stages); !obstacle.empty())
      throw UsageError(obstacle);
    const auto [servers, devices, layers, addresses] = offloaded(stages);
    const Results& main = scenario.profiles[0];
    const LlamaSettings settings = main.llama_settings();
    const LlamaSettings usual;
    std::string flags = fmt::format("-ngl {}", std::reduce(layers.begin(), layers.end()));
    if (!layers.empty()) flags += fmt::format(" -ts {}", fmt::join(layers, ","));
    // It looks each device up as it reads the flag, so the servers must come first.
    if (!servers.empty()) flags += " --rpc " + join(servers, ",");
    flags += fmt::format(
        " --device {} -c {} -np {} -fa {} -t {}", devices.empty() ? "none" : join(devices, ","),
        std::int64_t{generation().context} * generation().users, generation().users,
        settings.flash_attention, main.settings.threads.value_or(1));
    if (settings.micro_batch > llama_batch_tokens)
      flags += fmt::format(" -b {}", settings.micro_batch);
    if (settings.micro_batch != usual.micro_batch)
      flags += fmt::format(" -ub {}", settings.micro_batch);
    if (settings.cache_type_k != usual.cache_type_k) flags += " -ctk " + settings.cache_type_k;
    if (settings.cache_type_v != usual.cache_type_v) flags += " -ctv " + settings.cache_type_v;
    return flags + fmt::format(" --cache-ram {}", prompt_cache_bytes(stages) / mib);
  }

  /// Sets the plan's speed beside that of llama.cpp's own split.
  std::string describe_speed() const {
    const auto speed_of = [&](const Stages& own) {
      const TokenCost cost = cost_of_tokens(own);
      return token_rate_text(cost.tokens_per_s) + " after " + format_seconds(cost.ttft_s);
    };
    const Stages by_memory = split_by_memory(scenario, hosts_);
    const auto size = [](const Stage& stage) {
      return fmt::format("{} on {}", layers_cell(stage.layers), printable(stage.host));
    };
    return fmt::format("{} for a prompt of {}; llama.cpp's own split by memory (layers {}) {}",
                       speed_of(plan.stages), generation().prompt, join(by_memory, ", ", size),
                       can_be_predicted(by_memory) ? "gives " + speed_of(by_memory)
                       : cost_of(scenario.problem, by_memory).fits
                           ? "would send a cache between devices for every token"
                           : "does not fit, or was not measured");
  }

  std::vector<LlamaHost> hosts_;  // There is one for each type.
};

}  // namespace

std::unique_ptr<Pipeline> llama_cpp_pipeline(const PlanRequest& request, Scenario scenario) {
  return std::make_unique<LlamaCppPipeline>(request, std::move(scenario));
}

Offloaded offloaded_stages(const Pipeline& pipeline) {
  const auto& own = dynamic_cast<const LlamaCppPipeline&>(pipeline);
  if (const std::string obstacle = own.obstacle_to_flags(own.plan.stages); !obstacle.empty())
    throw UsageError(obstacle);
  return own.offloaded(own.plan.stages);
}

}  // namespace shardprof
