#include "fleet/rank/member.hpp"

#include "fleet/rank/link_probe.hpp"
#include "fleet/rank/seat.hpp"
#include "orchestrator/commands/profile_checks.hpp"
#include "orchestrator/commands/profile_remarks.hpp"

namespace shardprof::fleet {
namespace {

constexpr const char* other_command = "it was started with another command than rank 0";

}  // namespace

Member::Member(const FleetCommand& command, Console& console)
    : console_(console),
      introduction_(take_seat(command.rank, command.profile.cpus, console)),
      command_(command.profile) {
  introduction_.type = command.type;
  introduction_.types.reserve(command.types.size());
  for (const auto& [host, type] : command.types) introduction_.types.push_back({host, type});
  Spawner asker({.setup = {.libraries = command_.libraries}});
  command_.device = own_device(command_.device, asker);
  profiler_.emplace(command_, console_, [this] { uplink_.attend(); });
}

Member::Member(const VerifyCommand& command, Console& console)
    : console_(console), introduction_(take_seat(command.rank, command.cpus, console)) {
  stage_.emplace(command.timeout_s, uplink_);
}

Letter Member::answer(const Letter& request, const World& world) {
  world_ = &world;
  try {
    return std::visit([&](const auto& body) { return reply_to(body); }, request);
  } catch (const Error& error) {
    return letter::Failed{error.what(), dynamic_cast<const UsageError*>(&error) != nullptr};
  } catch (const fs::filesystem_error& error) {
    return letter::Failed{error.what()};
  }
}

ProfileHost& Member::profiler() {
  if (!profiler_) throw UsageError(other_command);
  return *profiler_;
}

StageHost& Member::stage() {
  if (!stage_) throw UsageError(other_command);
  return *stage_;
}

Letter Member::reply_to(const letter::Introduce& /*request*/) { return introduction_; }

Letter Member::reply_to(const letter::Name& request) {
  host_ = request.host;
  console_.speak_as(host_);
  return letter::Done{};
}

Letter Member::reply_to(const letter::Offer& request) { return inbox_.consider(request, host_); }

Letter Member::reply_to(const letter::Piece& request) {
  inbox_.take(request);
  return letter::Done{};
}

Letter Member::reply_to(const letter::ModelInputs& request) {
  inbox_.open(request);
  return letter::Done{};
}

Letter Member::reply_to(const letter::Describe& /*request*/) {
  const Results results = profiler().describe();
  return letter::Description{results.system, results.settings, results.runtime,
                             profiler().platform().runtime.accelerator};
}

Letter Member::reply_to(const letter::ProbeLink& request) {
  return probe_link(*world_, request, uplink_);
}

Letter Member::reply_to(const letter::Measure& request) {
  std::vector<Job> jobs;
  jobs.reserve(request.tasks.size());
  for (const auto& [layer, samples] : request.tasks) {
    jobs.push_back({.range = {layer, layer}, .as_layer = true, .samples = samples});
  }
  Results own = profiler().describe();
  if (!request.is_trial) warn_of_machine(own, console_);
  const auto save = [&](News news) {
    for (const News::Measured& one : news.rows) own.layer_rows[one.range] = one.row;
    uplink_.tell(std::move(news), request.waits);
  };
  SweepLog log(false);
  ProcessExecutor executor = profiler().executor_for(inbox_.setup().model, log);
  const ProfileHost::Outcome outcome = profiler().sweep(
      jobs, request.rule, inbox_.setup(), executor, {.save = save, .between_steps = uplink_.pause},
      request.is_trial ? Progress::Lines::none : Progress::Lines::few);
  console_.clear_status();
  if (request.is_trial) return letter::Done{};
  for (const std::string& warning : outcome.disturbances) console_.warning(warning);
  remark_on_jobs(jobs, own, console_);
  return letter::Done{};
}

Letter Member::reply_to(const letter::LoadStage& request) {
  return stage().load(request, inbox_.setup());
}

Letter Member::reply_to(const letter::RunStage& request) {
  return stage().run(request, *world_, console_);
}

Letter Member::reply_to(const letter::CheckOutputs& request) {
  return msg::Text{stage().check(request, inbox_.setup())};
}

}  // namespace shardprof::fleet
