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
#include "orchestrator/plan/workloads/choose.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof {

void emit_plan(const fs::path& folder, const std::optional<fs::path>& model,
               const Pipeline& pipeline, Console& console) {
  pipeline.require(Capability::emit);
  const Results& profile = pipeline.scenario.profiles[pipeline.plan.stages.front().type];
  refuse_stand_in(profile, "--emit");
  catch_signals();
  Spawner spawner = spawner_for(profile, console);
  emit_stages(
      folder, pipeline,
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

/// Each gets the host of its name, if all have one. Otherwise they take the hosts in order.
Stages on_named_hosts(const Problem& problem, const Stages& wanted, const std::string& source) {
  std::vector<LayerRange> partition;
  Stages named;
  for (const Stage& stage : wanted) {
    partition.push_back(stage.layers);
    for (std::size_t type = 0; type < problem.types.size() && !stage.host.empty(); ++type) {
      if (std::ranges::count(problem.types[type].hosts, stage.host) > 0)
        named.push_back({type, stage.host, stage.layers});
    }
  }
  Stages in_order = stages_of_partition(problem, partition, source);
  if (named.size() < in_order.size()) return in_order;
  for (std::size_t i = 0; i < named.size(); ++i) {
    const auto first = std::ranges::find(named, named[i].host, &Stage::host) - named.begin();
    if (std::cmp_equal(first, i % problem.hosts_for(named.size()))) continue;
    throw Error(problem.stages_per_host() == 1
                    ? source + " has two stages on " + named[i].host + ", but a host runs one"
                    : source + " has stages that do not go round the hosts in turn");
  }
  return named;
}

/// It is empty if they are to be searched for.
Stages given_stages(const VerifyRequest& request, const Problem& problem) {
  if (request.saved) return on_named_hosts(problem, request.saved->stages(), "the saved plan");
  if (!request.emitted) return {};
  Stages emitted;
  for (const auto& [file, host, layers] : request.emitted->stages)
    emitted.push_back({0, host, layers});
  return on_named_hosts(problem, emitted, request.emitted->folder);
}

void choose_stages(const VerifyRequest& request, Pipeline& pipeline, Console& console) {
  if (!request.partition.empty()) {
    adopt_partition(pipeline, request.partition);
    return complete_given_plan(pipeline, console);
  }
  const Stages stages = given_stages(request, pipeline.scenario.problem);
  if (stages.empty()) {
    complete_plan(pipeline, console);
    if (pipeline.plan.bound_s) console.note(pipeline.describe_gap());
    return;
  }
  pipeline.adopt(stages);
  if (request.saved) request.saved->restore(pipeline);
  complete_given_plan(pipeline, console);
}

/// The text decides the prompt's length, and so comes before the plan.
void take_text(const VerifyRequest& request, Pipeline& pipeline, Spawner& spawner,
               Console& console) {
  const Results& profile = pipeline.scenario.profiles.front();
  refuse_stand_in(profile, "--text");
  pipeline.take_prompt(
      encode_text(find_profiled_model(model_place(request), profile, spawner, console).model,
                  request.text.value(), spawner));
}

/// Each has the kind of device and the threads with which it was profiled.
std::vector<PlacedStage> wanted_places(const VerifyRequest& request, const Scenario& scenario,
                                       const Stages& stages, Console& console) {
  const std::span firsts(stages.begin(), scenario.problem.hosts_for(stages.size()));
  if (!request.devices.empty() && request.devices.size() < firsts.size()) {
    throw UsageError("--devices must name one for each of " +
                     counted(std::ssize(firsts), firsts.size() < stages.size() ? "host" : "stage"));
  }
  std::vector<PlacedStage> places;
  for (const Stage& stage : firsts) {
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
    places.back().ranks = profile.degree();
  }
  for (std::size_t i = firsts.size(); i < stages.size(); ++i)
    places[i % firsts.size()].later_stages.push_back(stages[i].layers);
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

/// Runs one partition, from its places to its figures.
class Run {
 public:
  Run(const VerifyRequest& request, Verdict& verdict, std::unique_ptr<Transport> transport,
      Console& console)
      : request_(request),
        verdict_(verdict),
        pipeline_(*verdict.pipeline),
        transport_(std::move(transport)),
        console_(console) {}

  Transport& transport() { return *transport_; }

  void place() {
    stages_ = wanted_places(request_, pipeline_.scenario, pipeline_.plan.stages, console_);
    if (pipeline_.can(Capability::libraries))
      transport_->spawner().set_up_with({.libraries = stages_.front().libraries});
    predict(false);
    const PipelineCost cost = pipeline_.cost({});
    for (std::size_t i = 0; i < stages_.size(); ++i)
      stages_[i].resident_bytes =
          verdict_.predicted["stages"][i].value("peak_rss_bytes", cost.stages[i].memory_bytes);
    refuse_shortages(request_, transport_->place(pipeline_, stages_), console_);
    predict(transport_->is_one_machine());
    verdict_.predicted.update(pipeline_.intervals(as_run_));
  }

  void load(const ProfileSetup& setup) {
    if (const auto& emitted = request_.emitted; emitted && verdict_.is_emitted) {
      for (std::size_t i = 0; i < stages_.size(); ++i)
        stages_[i].emitted = emitted->file_of(i, setup.model);
    }
    refuse_shortages(request_, transport_->load(setup, stages_), console_);
    for (std::size_t i = 0; i < pipeline_.plan.stages.size(); ++i)
      verdict_.places.push_back(stages_[i % stages_.size()].place);
  }

  void run_round(int timed) {
    const bool is_cold = rounds_.empty() || !transport_->keeps_stages();
    stream_ = pipeline_.stream(as_run_,
                               {timed, is_cold, transport_->queues_per_link(), verdict_.prompts});
    rounds_.push_back(transport_->stream(stream_));
    verdict_.timed += timed;
    verdict_.measured = pipeline_.measure(rounds_);
    verdict_.tokens = rounds_.back().back().generated.tokens;
  }

  void measure_drift() {
    if (!pipeline_.has_reference()) return;
    references_.push_back(transport_->time_reference());
    verdict_.after_drift = pipeline_.predict_after_drift(as_run_, references_);
  }

  /// The stages have ended afterwards.
  void check(const ProfileSetup& setup, const NewTransport& new_transport) {
    verdict_.difference = transport_->check_outputs(verdict_.tokens);
    if (!stream_.train) return;
    if (console_.style().terminal) console_.set_status("checking the gradients");
    verdict_.gradients = check_first_step(pipeline_.scenario, setup, stages_, *stream_.train,
                                          rounds_.front(), new_transport()->spawner());
    verdict_.difference = verdict_.gradients->difference;
    console_.clear_status();
  }

 private:
  void predict(bool is_one_machine) {
    as_run_ = pipeline_.as_run(transport_->transfers(), is_one_machine);
    verdict_.predicted = pipeline_.predict(as_run_, {});
  }

  const VerifyRequest& request_;
  Verdict& verdict_;
  const Pipeline& pipeline_;
  std::unique_ptr<Transport> transport_;
  Console& console_;
  std::vector<PlacedStage> stages_;
  Problem as_run_;
  msg::Stream stream_;
  Streams rounds_;
  std::vector<std::vector<double>> references_;
};

std::vector<Verdict> baselines_of(const VerifyRequest& request, const Pipeline& planned,
                                  Console& console) {
  std::vector<Verdict> baselines;
  for (const std::vector<LayerRange>& partition : request.against) {
    const Stages stages =
        partition.empty() ? planned.even_split().stages
                          : stages_of_partition(planned.scenario.problem, partition, "--against");
    baselines.emplace_back(planned.copy()).pipeline->adopt(stages);
    if (stages == planned.plan.stages)
      console.note(partition_text(stages) +
                   " is the plan itself, so its gain shows only the noise");
  }
  if (std::unique_ptr<Pipeline> own = planned.runtimes_own())
    baselines.emplace_back(std::move(own)).is_runtimes_own = true;
  if (request.emitted) baselines.emplace_back(planned.copy());
  return baselines;
}

std::unique_ptr<Pipeline> pipeline_for(const VerifyRequest& request, Console& console) {
  PlanRequest wanted = request.plan;
  wanted.will_run = true;
  wanted.model_file = request.model;
  wanted.has_stages = !request.partition.empty() || request.emitted || request.saved;
  wanted.fills_stages = wanted.stages.has_value() && !wanted.traffic.has_server;
  // The run loads the model a second time to check it.
  wanted.most_main_bytes = static_cast<double>(available_memory_bytes()) / 2;
  if (request.saved) request.saved->complete(wanted);
  std::unique_ptr<Pipeline> pipeline = open_pipeline(wanted, console);
  if (request.saved) request.saved->check(pipeline->scenario);
  for (const auto& [is_asked, capability] : {std::pair{true, Capability::run},
                                             {!request.devices.empty(), Capability::devices},
                                             {request.emitted.has_value(), Capability::run_emitted},
                                             {request.steps.has_value(), Capability::steps},
                                             {request.text.has_value(), Capability::text},
                                             {!request.inputs_file.empty(), Capability::inputs}}) {
    if (is_asked) pipeline->require(capability);
  }
  if (request.microbatches == 1 && !pipeline->can(Capability::steps))
    throw UsageError("--microbatches takes a number from 2 on, except in training");
  return pipeline;
}

Verdict run_plan(const VerifyRequest& request, std::unique_ptr<Pipeline> opened,
                 const NewTransport& new_transport, Console& console) {
  Verdict verdict{std::move(opened)};
  Pipeline& pipeline = *verdict.pipeline;
  Run run(request, verdict, new_transport(), console);
  Transport& transport = run.transport();
  if (request.text) take_text(request, pipeline, transport.spawner(), console);
  choose_stages(request, pipeline, console);
  verdict.baselines = baselines_of(request, pipeline, console);
  verdict.is_emitted = request.emitted.has_value();
  for (const std::string& note : pipeline.run_notes(transport.transfers())) console.note(note);
  catch_signals();

  run.place();
  const Results& profile = pipeline.scenario.profiles[pipeline.plan.stages.front().type];
  if (transport.transfers() == Transfers::free && !profile.is_accelerated())
    note_unmeasured_sharing(pipeline.scenario.problem, pipeline.plan.stages, console);
  const ProfileSetup setup =
      find_profiled_model(model_place(request), profile, transport.spawner(), console);
  if (setup.model.manifest.gguf && setup.model.manifest.gguf->is_header_only) {
    throw Error("these results were measured from the header of " + profile.model_name +
                ", and verify needs its weights; give the file with -M");
  }
  if (request.emitted && !request.emitted->are_of(setup.description)) {
    throw Error("the stages in " + request.emitted->folder.string() +
                " are not of the model that was profiled; write them again with `plan --emit`");
  }
  const auto every_layer = std::views::iota(1, setup.model.size() + 1);
  fetch_weights(setup.model, {every_layer.begin(), every_layer.end()}, console);
  verdict.prompts = pipeline.prompts(setup.model.manifest);

  std::list<Run> baselines;
  for (Verdict& baseline : verdict.baselines) {
    baseline.prompts = verdict.prompts;
    baselines.emplace_back(request, baseline, new_transport(), console).place();
    baselines.back().load(setup);
  }
  if (!baselines.empty()) run.place();  // It has only the memory that they leave.
  run.load(setup);

  const RunLength length(
      {.asked = pipeline.can(Capability::steps) ? request.steps : request.microbatches,
       .has_baselines = !baselines.empty(),
       .keeps_stages = transport.keeps_stages()},
      pipeline.unit(verdict.predicted));
  std::vector<Figures> measured;
  for (int round = 0; !length.is_enough(round, measured); ++round) {
    run.run_round(length.size_of(round));
    run.measure_drift();
    for (Run& baseline : baselines) baseline.run_round(length.size_of(round));
    measured.assign(1, verdict.measured);
    for (const Verdict& baseline : verdict.baselines) measured.push_back(baseline.measured);
  }
  baselines.clear();
  run.check(setup, new_transport);
  if (const auto original = original_of(model_place(request), profile);
      original && request.checks_original && verdict.difference.empty()) {
    const std::unique_ptr<Transport> here = new_transport();
    here->spawner().set_up_with({.libraries = libraries_for(request, profile)});
    verdict.original = check_against_original(
        *original, setup, {verdict.prompts, verdict.tokens, verdict.places.front().device},
        request.timeout_s, here->spawner(), console);
  }
  if (request.text ||
      (profile.settings.prompt_inputs && fs::exists(setup.model.path / tokenizer_name))) {
    verdict.answer = decode_ids(setup.model, verdict.tokens.at(0), new_transport()->spawner());
  }
  return verdict;
}

}  // namespace

std::unique_ptr<Pipeline> plan_to_verify(const VerifyRequest& request, Console& console) {
  std::unique_ptr<Pipeline> pipeline = pipeline_for(request, console);
  choose_stages(request, *pipeline, console);
  return pipeline;
}

Verdict verify_here(const VerifyRequest& request, Console& console) {
  std::unique_ptr<Pipeline> pipeline = pipeline_for(request, console);
  const Results first = pipeline->scenario.profiles[0];
  const auto new_transport = [&] {
    return first.under_llama_cpp()
               ? llama_cpp_transport(first, request.cpus, request.timeout_s, console)
               : local_transport(request.cpus, request.timeout_s, console);
  };
  return run_plan(request, std::move(pipeline), new_transport, console);
}

Verdict verify(const VerifyRequest& request, const NewTransport& new_transport, Console& console) {
  std::unique_ptr<Pipeline> pipeline = pipeline_for(request, console);
  pipeline->require(Capability::fleet);
  return run_plan(request, std::move(pipeline), new_transport, console);
}

}  // namespace shardprof
