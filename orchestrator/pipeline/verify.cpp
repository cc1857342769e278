#include "orchestrator/pipeline/verify.hpp"

#include <fmt/format.h>
#include <list>
#include <ranges>
#include <unistd.h>

#include "common/limits.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/checkpoint.hpp"
#include "orchestrator/model/tokens.hpp"
#include "orchestrator/pipeline/profiled_model.hpp"
#include "orchestrator/pipeline/run_length.hpp"
#include "orchestrator/plan/choose_plan.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof {
void emit_plan(const fs::path& folder, const std::optional<fs::path>& model,
               const Scenario& scenario, const Stages& stages, Console& console) {
  const Results& profile = scenario.profiles[stages.front().type];
  if (profile.training)
    throw UsageError("--emit writes stages for inference, but these results are of training");
  refuse_stand_in(profile, "--emit");
  catch_signals();
  Spawner spawner = spawner_for(profile, console);
  emit_stages(
      folder, scenario, stages,
      find_profiled_model({.model = model, .flag = "--emit-from"}, profile, spawner, console),
      spawner, console);
}

namespace {

ModelPlace model_place(const VerifyRequest& request) {
  return {.model = request.model, .inputs_file = request.inputs_file};
}

/// The libraries that the request names, else those that the profile was taken with.
std::vector<std::string> libraries_for(const VerifyRequest& request, const Results& profile) {
  return request.libraries.empty() ? profile.settings.libraries.value_or({}) : request.libraries;
}

/// A user's own cut takes the hosts in the order in which they are listed.
Stages stages_of_partition(const Problem& problem, const std::vector<LayerRange>& partition,
                           const std::string& flag) {
  if (partition.back().last != problem.layers()) {
    throw UsageError(fmt::format("{} ends at layer {}, but the model has {}", flag,
                                 partition.back().last, counted(problem.layers(), "layer")));
  }
  if (std::ssize(partition) > problem.usable_hosts()) {
    throw UsageError(flag + " has more stages than there are hosts");
  }
  Stages stages;
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    for (const std::string& host : problem.types[type].hosts) {
      if (stages.size() < partition.size())
        stages.push_back({type, host, partition[stages.size()]});
    }
  }
  return stages;
}

/// Each has the host that it was planned for, if there is one of that name.
Stages stages_as_emitted(const Problem& problem, const EmittedStages& emitted) {
  std::vector<LayerRange> partition;
  Stages named;
  for (const auto& [file, host, layers] : emitted.stages) {
    partition.push_back(layers);
    for (std::size_t type = 0; type < problem.types.size(); ++type) {
      if (std::ranges::count(problem.types[type].hosts, host) > 0)
        named.push_back({type, host, layers});
    }
  }
  Stages in_order = stages_of_partition(problem, partition, emitted.folder);
  return named.size() == in_order.size() ? named : in_order;
}

Stages choose_stages(const VerifyRequest& request, Scenario& scenario, Console& console) {
  if (request.partition.empty() && !request.emitted) {
    PlanRequest wanted = request.plan;
    wanted.fills_stages = wanted.stages.has_value();
    // The run loads the model a second time to check it.
    wanted.most_main_bytes = static_cast<double>(available_memory_bytes()) / 2;
    const Plan plan = plan_or_explain(wanted, scenario, console);
    if (plan.bound_s) console.note(describe_gap(scenario, plan));
    return plan.stages;
  }
  Stages stages = request.emitted
                      ? stages_as_emitted(scenario.problem, *request.emitted)
                      : stages_of_partition(scenario.problem, request.partition, "--partition");
  adopt_stages(scenario, stages, console);
  if (!cost_of(scenario.problem, stages).fits) {
    console.warning("a stage of this partition is predicted not to fit in its host's memory");
  }
  return stages;
}

/// The text decides the prompt's length, and so comes before the plan.
void take_text(const VerifyRequest& request, Verdict& verdict, Spawner& spawner, Console& console) {
  Scenario& scenario = verdict.scenario;
  if (!scenario.generation) {
    if (request.text)
      throw UsageError("--text is a prompt, but these results are of " +
                       scenario.profiles[0].kind_text() + "; profile with -p");
    return;
  }
  if (!request.inputs_file.empty())
    throw UsageError("--inputs is for a forward pass; give a prompt with --text");
  if (!request.text) return;
  const Results& profile = scenario.profiles.front();
  refuse_stand_in(profile, "--text");
  const std::vector<std::int64_t> ids =
      encode_text(find_profiled_model(model_place(request), profile, spawner, console).model,
                  *request.text, spawner);
  GenerationRequest asked = request.plan.generation;
  asked.prompt = static_cast<int>(ids.size());
  scenario.generation = settle(asked, *profile.generation);
  verdict.prompts.assign(scenario.generation->users, ids);
}

/// Where a transfer decides the plan's speed.
void note_transfers(const Verdict& verdict, Transfers transfers, Console& console) {
  const Scenario& scenario = verdict.scenario;
  const PipelineCost cost = cost_of(scenario.problem, verdict.stages);
  if (const auto& step = scenario.problem.step; step && step->replicas > 1) {
    console.note(
        fmt::format("one of the {} replicas is run, so the prediction leaves out their all-reduce",
                    step->replicas));
  }
  if (scenario.generation || scenario.problem.step) {
    const auto takes_time = [](const StageCost& stage) { return stage.transfer_s > 0; };
    if (transfers == Transfers::free && std::ranges::any_of(cost.stages, takes_time))
      console.note("there is no network here, so the prediction leaves out the plan's transfers");
  } else if (cost.bottleneck_s() > cost.stages[cost.slowest].compute_s) {
    console.note(
        transfers == Transfers::free
            ? "a transfer is the plan's bottleneck, but there is no network here: the "
              "prediction is for compute alone"
            : fmt::format("the transfer after stage {} is the bottleneck", cost.slowest + 1));
  }
}

/// With the kind of device and the threads with which each was profiled.
std::vector<PlacedStage> wanted_places(const VerifyRequest& request, const Scenario& scenario,
                                       const Stages& stages, Console& console) {
  if (!request.devices.empty() && request.devices.size() < stages.size()) {
    throw UsageError("--devices must name one for each of " + counted(std::ssize(stages), "stage"));
  }
  std::vector<PlacedStage> places;
  for (const Stage& stage : stages) {
    const Results& profile = scenario.profiles[stage.type];
    const std::string kind = profile.kind_of_device();
    Place place{.device = request.devices.empty() ? kind : request.devices[places.size()],
                .host = stage.host};
    if (device_kind(place.device) != kind) {
      throw UsageError(fmt::format("stage {} was profiled on {}, not {}", places.size() + 1, kind,
                                   place.device));
    }
    const Recorded<int>& threads = profile.settings.threads;
    if (!threads) console.warning("the profile does not record its threads; one is used");
    if (threads && !profile.is_accelerated())
      place.threads = static_cast<int>(threads.node.as_int(1, limits::threads));
    places.push_back({stage.layers, place, stage.type, libraries_for(request, profile)});
  }
  return places;
}

void refuse_shortages(const VerifyRequest& request, const std::vector<std::string>& shortages,
                      Console& console) {
  for (const std::string& shortage : shortages) {
    if (shortage.empty()) continue;
    if (!request.oversubscribe) throw Error(shortage + ". --oversubscribe runs it anyway");
    console.warning("oversubscribed, so expect it to be slower than predicted: " + shortage);
  }
}

/// One partition, from its places to its figures.
class Pipeline {
 public:
  Pipeline(const VerifyRequest& request, Verdict& verdict, std::unique_ptr<Transport> transport,
           Console& console)
      : request_(request), verdict_(verdict), transport_(std::move(transport)), console_(console) {}

  Transport& transport() { return *transport_; }

  void place() {
    const Scenario& scenario = verdict_.scenario;
    stages_ = wanted_places(request_, scenario, verdict_.stages, console_);
    if (scenario.llama_hosts.empty())
      transport_->spawner().set_up_with({.libraries = stages_.front().libraries});
    predict(false);
    refuse_shortages(request_, transport_->place(scenario, verdict_.predicted, stages_), console_);
    predict(transport_->is_one_machine());
  }

  void load(const ProfileSetup& setup) {
    if (const auto& emitted = request_.emitted; emitted && verdict_.is_emitted) {
      for (std::size_t i = 0; i < stages_.size(); ++i)
        stages_[i].emitted = emitted->file_of(i, setup.model);
    }
    refuse_shortages(request_, transport_->load(setup, stages_), console_);
    for (const PlacedStage& stage : stages_) verdict_.places.push_back(stage.place);
  }

  void run_block(int timed) {
    run_.push_back(transport_->stream(schedule(timed)));
    verdict_.timed_microbatches += timed;
    verdict_.measured = measured_figures(verdict_.scenario, verdict_.stages, run_);
    verdict_.tokens = run_.back().back().generated.tokens;
  }

  void measure_drift() {
    if (!transport_->can_time_alone()) return;
    const Scenario& scenario = verdict_.scenario;
    alone_.push_back(transport_->time_alone({reference_workloads(scenario, verdict_.stages)}));
    verdict_.after_drift = figures_after_drift(scenario, as_run_, verdict_.stages, alone_);
  }

  /// The stages have ended afterwards.
  void check(const ProfileSetup& setup, const NewTransport& new_transport) {
    verdict_.difference = transport_->check_outputs(verdict_.tokens);
    if (!as_run_.step) return;
    if (console_.style().terminal) console_.set_status("checking the gradients");
    verdict_.gradients = check_first_step(verdict_.scenario, setup, stages_, run_.front(),
                                          new_transport()->spawner());
    verdict_.difference = verdict_.gradients->difference;
    console_.clear_status();
  }

 private:
  void predict(bool is_one_machine) {
    as_run_ =
        problem_as_run(verdict_.scenario, verdict_.stages, transport_->transfers(), is_one_machine);
    verdict_.predicted = predicted_figures(verdict_.scenario, as_run_, verdict_.stages);
  }

  /// One microbatch after another, steps, or whole conversations after short ones that warm the
  /// stages up.
  msg::Stream schedule(int timed) const {
    const Scenario& scenario = verdict_.scenario;
    if (as_run_.step) {
      return {.warmups = run_.empty() ? 1 : 0,
              .timed = timed,
              .train = schedule_of(scenario, as_run_, verdict_.stages)};
    }
    if (const auto& generation = scenario.generation) {
      const Serving serving(scenario.problem, *generation, scenario.groups);
      return {.warmups = run_.empty() || !transport_->can_time_alone() ? 1 : 0,
              .timed = timed,
              .generate = msg::Generate{verdict_.prompts, generation->gen, generation->context,
                                        serving.group_sizes()}};
    }
    // Until the compiler has optimised a stage and its memory is paged in.
    constexpr int slow_passes = 3;
    const auto stages = static_cast<int>(stages_.size());
    // A stage can be a full queue ahead of the next, and none may be timed while another is slow,
    // or idle.
    const int ahead = queue_slots * transport_->queues_per_link() * (stages - 1);
    return {.warmups = run_.empty() ? slow_passes + ahead : stages,
            .timed = timed,
            .checked = checked_microbatches};
  }

  const VerifyRequest& request_;
  Verdict& verdict_;
  std::unique_ptr<Transport> transport_;
  Console& console_;
  std::vector<PlacedStage> stages_;
  Problem as_run_;
  Streams run_;
  std::vector<AloneTimes> alone_;
};

std::vector<Verdict> rivals_of(const VerifyRequest& request, const Verdict& plan,
                               Console& console) {
  std::vector<Verdict> rivals;
  for (const std::vector<LayerRange>& partition : request.against) {
    Verdict& rival = rivals.emplace_back(plan);
    rival.stages = partition.empty()
                       ? compare_with_even_split(plan.scenario, plan.stages).split.stages
                       : stages_of_partition(plan.scenario.problem, partition, "--against");
    adopt_stages(rival.scenario, rival.stages, console);
    if (rival.stages == plan.stages) {
      console.note(partition_text(plan.stages) +
                   " is the plan itself, so its gain shows only the noise");
    }
  }
  if (request.emitted) rivals.push_back(plan);
  return rivals;
}

void check_counts(const VerifyRequest& request, const Scenario& scenario) {
  if (scenario.problem.step) {
    if (request.emitted)
      throw UsageError("emitted stages are for inference, but these results are of training");
  } else if (request.steps) {
    throw UsageError("--steps is for training; give --microbatches, or profile with --train");
  } else if (request.microbatches == 1) {
    throw UsageError("--microbatches takes a number from 2 on, except in training");
  }
}

VerifyRequest at_best_microbatch(VerifyRequest request, Console& console) {
  request.plan = with_best_microbatch(request.plan, console);
  return request;
}

Verdict run_plan(const VerifyRequest& request, Scenario asked, const NewTransport& new_transport,
                 Console& console) {
  Verdict verdict{std::move(asked)};
  const Scenario& scenario = verdict.scenario;
  check_counts(request, scenario);
  Pipeline plan(request, verdict, new_transport(), console);
  Transport& transport = plan.transport();
  take_text(request, verdict, transport.spawner(), console);
  verdict.stages = choose_stages(request, verdict.scenario, console);
  verdict.rivals = rivals_of(request, verdict, console);
  verdict.is_emitted = request.emitted.has_value();
  note_transfers(verdict, transport.transfers(), console);
  catch_signals();

  plan.place();
  const Results& profile = scenario.profiles[verdict.stages.front().type];
  if (transport.transfers() == Transfers::free && !profile.is_accelerated())
    note_unmeasured_sharing(scenario.problem, verdict.stages, console);
  const ProfileSetup setup =
      find_profiled_model(model_place(request), profile, transport.spawner(), console);
  if (request.emitted && !request.emitted->are_of(setup.description)) {
    throw Error("the stages in " + request.emitted->folder.string() +
                " are not of the model that was profiled; write them again with `plan --emit`");
  }
  const auto every_layer = std::views::iota(1, setup.model.size() + 1);
  fetch_weights(setup.model, {every_layer.begin(), every_layer.end()}, console);
  if (const auto& generation = scenario.generation; generation && !request.text)
    verdict.prompts = made_up_prompts(setup.model.manifest, generation->users, generation->prompt);

  std::list<Pipeline> rivals;
  for (Verdict& rival : verdict.rivals) {
    rival.prompts = verdict.prompts;
    rivals.emplace_back(request, rival, new_transport(), console).place();
    rivals.back().load(setup);
  }
  if (!rivals.empty()) plan.place();  // in the memory that they leave
  plan.load(setup);

  const RunLength length({.asked = scenario.problem.step ? request.steps : request.microbatches,
                          .tokens = scenario.generation ? scenario.generation->gen : 0,
                          .has_rivals = !rivals.empty(),
                          .can_time_alone = transport.can_time_alone()},
                         verdict.predicted);
  std::vector<Figures> measured;
  for (int block = 0; !length.is_enough(block, measured); ++block) {
    const int own = length.size_of(block);
    plan.run_block(own);
    plan.measure_drift();
    for (Pipeline& rival : rivals) rival.run_block(own);
    measured = {verdict.measured};
    for (const Verdict& rival : verdict.rivals) measured.push_back(rival.measured);
  }
  rivals.clear();
  plan.check(setup, new_transport);
  if (const auto original = original_of(model_place(request), profile);
      original && request.checks_original && verdict.difference.empty()) {
    const std::unique_ptr<Transport> here = new_transport();
    here->spawner().set_up_with({.libraries = libraries_for(request, profile)});
    verdict.original = check_against_original(
        *original, setup, {verdict.prompts, verdict.tokens, verdict.places.front().device},
        request.timeout_s, here->spawner(), console);
  }
  if (request.text) {
    verdict.answer = decode_ids(setup.model, verdict.tokens.at(0), new_transport()->spawner());
  }
  return verdict;
}

}  // namespace

Verdict verify_here(const VerifyRequest& asked, Console& console) {
  const VerifyRequest request = at_best_microbatch(asked, console);
  Scenario scenario = read_scenario(request.plan, console);
  if (!scenario.llama_hosts.empty() && !request.devices.empty())
    throw UsageError("under llama.cpp the profiles name the devices; leave out --devices");
  const Results first = scenario.profiles[0];
  const auto new_transport = [&] {
    return first.under_llama_cpp()
               ? llama_cpp_transport(first, request.cpus, request.timeout_s, console)
               : local_transport(request.cpus, request.timeout_s, console);
  };
  return run_plan(request, std::move(scenario), new_transport, console);
}

Verdict verify(const VerifyRequest& asked, const NewTransport& new_transport, Console& console) {
  const VerifyRequest request = at_best_microbatch(asked, console);
  Scenario scenario = read_scenario(request.plan, console);
  if (!scenario.llama_hosts.empty()) {
    throw UsageError(
        "llama.cpp reaches other hosts through their rpc-servers; run verify on the "
        "main host alone, without mpirun or srun");
  }
  return run_plan(request, std::move(scenario), new_transport, console);
}

}  // namespace shardprof
