#include "orchestrator/fleet/rank_server.hpp"

#include <future>

#include "orchestrator/fleet/binding.hpp"
#include "orchestrator/fleet/links.hpp"
#include "orchestrator/profile/checks.hpp"
#include "orchestrator/profile/llama_trial.hpp"
#include "orchestrator/profile/shares.hpp"

namespace shardprof::fleet {
namespace {

constexpr const char* other_command = "it was started with another command than rank 0";

}  // namespace

RankServer::RankServer(const FleetRequest& request, Console& console)
    : console_(console),
      introduction_(bind_rank(request.rank, request.profile.host.cpus, console)),
      profile_(request.profile) {
  introduction_.type = request.type;
  introduction_.types.reserve(request.types.size());
  for (const auto& [host, type] : request.types) introduction_.types.push_back({host, type});
  Spawner asker({.setup = {.libraries = profile_.host.setup.libraries}});
  if (!profile_.host.setup.llama_cpp)
    profile_.host.device = own_device(profile_.host.device, asker);
  profiler_.emplace(profile_.host, console_, [this] { hooks_.poll(); });
}

RankServer::RankServer(const VerifyRequest& request, const RankOptions& rank, Console& console)
    : console_(console), introduction_(bind_rank(rank, request.cpus, console)) {
  stage_.emplace(request.timeout_s, hooks_, console);
}

RankMessage RankServer::answer(const RankMessage& request, const World& world) {
  world_ = &world;
  try {
    return std::visit([&](const auto& body) { return reply_to(body); }, request);
  } catch (const Error& error) {
    return rpc::Failed{error.what(), dynamic_cast<const UsageError*>(&error) != nullptr};
  } catch (const fs::filesystem_error& error) {
    return rpc::Failed{error.what()};
  }
}

ProfileHost& RankServer::profiler() {
  if (!profiler_) throw UsageError(other_command);
  return *profiler_;
}

StageHost& RankServer::stage() {
  if (!stage_) throw UsageError(other_command);
  return *stage_;
}

RankMessage RankServer::reply_to(const rpc::Introduce& /*request*/) { return introduction_; }

RankMessage RankServer::reply_to(const rpc::Name& request) {
  host_ = request.host;
  console_.speak_as(host_);
  return rpc::Done{};
}

RankMessage RankServer::reply_to(const rpc::ModelFiles& request) {
  return inbox_.consider(request, host_);
}

RankMessage RankServer::reply_to(const rpc::FileChunk& request) {
  inbox_.take(request);
  return rpc::Done{};
}

RankMessage RankServer::reply_to(const rpc::LayerInputs& request) {
  inbox_.take(request);
  return rpc::Done{};
}

RankMessage RankServer::reply_to(const rpc::Describe& /*request*/) {
  const Results results = describe();
  return rpc::Description{results.system, results.settings, results.runtime,
                          profiler().platform().runtime.accelerator, profiler().platform().budget};
}

RankMessage RankServer::reply_to(const rpc::ProbeLink& request) {
  rpc::LinkFigures figures = probe_link(*world_, request, hooks_);
  if (profile_.host.setup.llama_cpp) {
    figures.hand_over.clear();  // it has a transport of its own
    return figures;
  }
  // A value also passes through the queue between the stage and its rank.
  msg::TimeHandOvers sizes;
  for (const HandOver& cost : figures.hand_over) sizes.bytes.push_back(cost.bytes);
  const std::vector<HandOver> queued = spawner().start()->ask(sizes).by_size;
  for (std::size_t i = 0; i < queued.size(); ++i) {
    figures.hand_over[i].send_s += queued[i].send_s + queued[i].receive_s;
    figures.hand_over[i].receive_s += queued[i].receive_s;
  }
  return figures;
}

RankMessage RankServer::reply_to(const rpc::Measure& request) {
  std::vector<Job> jobs;
  jobs.reserve(request.tasks.size());
  for (const auto& [layer, samples, others] : request.tasks) {
    jobs.push_back({.range = {layer, layer},
                    .workload = inbox_.setup().description.workload(),
                    .as_layer = true,
                    .samples = samples,
                    .others = others});
  }
  profiler().take_on(inbox_.setup().model);
  check_room_for_cache(jobs, inbox_.setup().model, profiler().platform().budget);
  Results own = describe();
  own.generation = inbox_.setup().description.generation;
  console_.take_warnings();
  if (!request.is_trial) warn_of_machine(own, console_);
  const auto save = [&](RowUpdates updates) {
    for (const RowUpdates::Measured& one : updates.rows) own.layer_rows[one.range] = one.row;
    if (inbox_.setup().model.manifest.is_eager())
      updates.resident_bytes = profiler().platform().runtime.resident_bytes;
    hooks_.tell(std::move(updates), request.waits);
  };
  SweepSettings settings{request.rule, profiler().platform().budget};
  if (!profile_.host.memory_budget_bytes) settings.budget.memory.host_bytes /= request.sharers;
  if (request.is_distinct) {
    settings.evict_bytes =
        bytes_to_evict(inbox_.setup().model, jobs, own.is_accelerated(), settings.budget);
  }
  if (!request.is_trial) {
    RowUpdates tried = try_llama_cpp(jobs, inbox_.setup(), profiler(), Compared::all, hooks_.pause);
    std::ranges::for_each(std::exchange(tried.warnings, {}), warnings_to(console_));
    if (tried.llama_trial) save(std::move(tried));
  }
  SweepLog log(false);
  const ProfileHost::Outcome outcome = profiler().sweep(
      jobs, settings, inbox_.setup(), log, {.save = save, .between_steps = hooks_.pause},
      request.is_trial ? Progress::Lines::none : Progress::Lines::few);
  console_.clear_status();
  if (request.is_trial) return rpc::Done{};
  for (const std::string& warning : outcome.disturbances) console_.warning(warning);
  remark_on_jobs(jobs, inbox_.setup().model.size(), console_);
  RowUpdates given{.warnings = console_.take_warnings()};
  for (std::string& warning : given.warnings) warning.insert(0, host_ + ": ");
  if (!given.warnings.empty()) hooks_.tell(std::move(given), request.waits);
  remark_on_rows(jobs, own, request.rule, console_);
  return rpc::Done{};
}

RankMessage RankServer::reply_to(const rpc::TimeCollectives& request) {
  // The leader must go on hearing from this rank.
  auto times = std::async(std::launch::async, [&] {
    return time_collectives(profiler(), request.degree, request.largest_bytes, console_);
  });
  while (times.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) hooks_.poll();
  return rpc::Collectives{times.get()};
}

RankMessage RankServer::reply_to(const rpc::LoadStage& request) {
  return stage().load(request, inbox_.setup());
}

RankMessage RankServer::reply_to(const rpc::RunStage& request) {
  return stage().run(request, *world_, console_);
}

RankMessage RankServer::reply_to(const rpc::TimeReference& request) {
  return stage().time_reference(request);
}

RankMessage RankServer::reply_to(const rpc::CheckOutputs& request) {
  return stage().check(request, inbox_.setup());
}

}  // namespace shardprof::fleet
