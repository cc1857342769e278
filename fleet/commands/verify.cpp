#include <fmt/format.h>

#include "fleet/commands/commands.hpp"
#include "fleet/lead/job.hpp"
#include "fleet/lead/share_model.hpp"
#include "orchestrator/commands/plan_setup.hpp"
#include "orchestrator/commands/verify_model.hpp"
#include "orchestrator/commands/verify_steps.hpp"
#include "orchestrator/io/numbers.hpp"

namespace shardprof::fleet {
namespace {

/// Of each stage. Only a cluster file knows the hosts' names; without one they are the ranks in
/// order.
std::vector<int> ranks_of(const VerifyCommand& command, const Scenario& scenario,
                          const Stages& stages, const Hosts& hosts) {
  std::vector<std::string> listed;
  for (const HostType& type : scenario.problem.types)
    std::ranges::copy(type.hosts, std::back_inserter(listed));
  std::vector<int> ranks;
  for (const Stage& stage : stages) {
    const auto place = std::ranges::find(listed, stage.host) - listed.begin();
    ranks.push_back(command.options.cluster.empty() ? static_cast<int>(place)
                                                    : rank_of(stage.host, hosts));
    if (ranks.back() < std::ssize(hosts)) continue;
    throw UsageError(fmt::format("the plan is for {}, but only {} were started",
                                 counted(std::ssize(listed), "host"),
                                 counted(std::ssize(hosts), "rank")));
  }
  return ranks;
}

/// Of the stages that run on one machine together.
void check_room(const VerifyCommand& command, const Verdict& verdict, const std::vector<int>& ranks,
                const Hosts& hosts, Console& console) {
  std::map<std::string, std::vector<std::size_t>> by_machine;
  for (std::size_t i = 0; i < ranks.size(); ++i)
    by_machine[hosts[ranks[i]].self.machine].push_back(i);
  for (const auto& [machine, stages] : by_machine) {
    const std::string names =
        join(stages, ", ", [&](std::size_t i) { return verdict.places[i].host; });
    std::map<int, double> loads;  // threads, by CPU
    double needed_bytes = 0;
    for (const std::size_t i : stages) {
      const Place& place = verdict.places[i];
      for (const int cpu : place.cpus)
        loads[cpu] += place.threads / static_cast<double>(place.cpus.size());
      needed_bytes += verdict.predicted.stages[i].peak_rss_bytes;
    }
    if (std::ranges::any_of(loads, [](const auto& load) { return load.second > 1 + 1e-9; })) {
      heed_shortage(command,
                    fmt::format("on {} the profile's threads would share CPUs; start the ranks "
                                "as they were profiled, or give each its own with --cpus",
                                names),
                    console);
    }
    heed_shortage(command,
                  memory_shortage(needed_bytes, hosts[ranks[stages[0]]].self.available_bytes,
                                  "the machine of " + names),
                  console);
  }
}

/// Whether the last stage's host can repeat what the others compute, to the last digit.
msg::Rounding rounding_of(const Scenario& scenario, const Stages& stages,
                          const std::vector<int>& ranks, const Hosts& hosts) {
  std::set<std::vector<std::string>> processors;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const Results& profile = scenario.profiles[stages[i].type];
    processors.insert({hosts[ranks[i]].self.cpu, profile.kind_of_device(),
                       profile.system.text_or("accelerator", ""),
                       profile.system.text_or("cpu_capability", ""),
                       profile.system.text_or("libtorch", ""), profile.system.text_or("blas", ""),
                       profile.settings.text_or("threads", "")});
  }
  return processors.size() == 1 ? msg::Rounding::alike : msg::Rounding::differs;
}

/// Each host has the libraries that its own profile was taken with. Returns each stage's device's
/// UUID.
std::vector<std::string> load_stages(const VerifyCommand& command, const Scenario& scenario,
                                     Verdict& verdict, const std::vector<int>& ranks,
                                     Leader& leader) {
  std::map<int, letter::LoadStage> requests;
  const std::vector<PlacedStage> stages = placed_stages(verdict);
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    leader.give_role(ranks[i], stage_name(i, stages[i].layers));
    requests[ranks[i]] = {stages[i],
                          libraries_for(command, scenario.profiles[verdict.stages[i].type])};
  }
  const auto devices = leader.ask(std::move(requests));
  std::vector<std::string> uuids;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    verdict.places[i].device = devices.at(ranks[i]).name;
    uuids.push_back(devices.at(ranks[i]).uuid);
  }
  return uuids;
}

/// Ranks can number one GPU differently, and different ones alike, as they do under Slurm.
void check_devices(const VerifyCommand& command, const Verdict& verdict,
                   const std::vector<std::string>& uuids, const std::vector<int>& ranks,
                   const Hosts& hosts, Console& console) {
  std::set<std::pair<std::string, std::string>> taken;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const std::string& device = verdict.places[i].device;
    const std::string& hostname = hosts[ranks[i]].self.hostname;
    if (device == "cpu") continue;
    if (uuids[i].empty() ? taken.emplace(hostname, device).second
                         : taken.emplace("", uuids[i]).second)
      continue;
    heed_shortage(command,
                  fmt::format("two stages are on {} of {}; give each its own", device, hostname),
                  console);
  }
}

std::vector<msg::Streamed> stream(const Verdict& verdict, const std::vector<int>& ranks,
                                  Leader& leader) {
  std::map<int, letter::RunStage> requests;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    letter::RunStage& request = requests[ranks[i]];
    // Between two stages there is a queue on either host.
    request.stream = stream_through(2 * (ranks.size() - 1), verdict.timed_microbatches);
    if (i > 0) request.before = ranks[i - 1];
    if (i + 1 < ranks.size()) request.after = ranks[i + 1];
  }
  const auto replies = leader.ask(std::move(requests));
  std::vector<msg::Streamed> stages;
  stages.reserve(ranks.size());
  for (const int rank : ranks) stages.push_back(replies.at(rank));
  return stages;
}

int verify(const VerifyCommand& command, Member& member, Leader& leader, Console& console) {
  const Hosts& hosts = leader.hosts();
  const Scenario scenario = read_scenario(command.options, console);
  Verdict verdict = predict(command, scenario, Transfers::as_planned, console);
  const std::vector<int> ranks = ranks_of(command, scenario, verdict.stages, hosts);
  verdict.places = wanted_places(command, scenario, verdict.stages, console);
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const Host& host = hosts[ranks[i]];
    verdict.places[i].host = host.name;
    verdict.places[i].cpus = host.self.cpus;
    warn_of_other_cpu(scenario.profiles[verdict.stages[i].type], host.self.cpu, "on " + host.name,
                      console);
  }
  check_room(command, verdict, ranks, hosts, console);

  const Results& profile = scenario.profiles.front();
  member.spawner().set_up_with({.libraries = libraries_for(command, profile)});
  share_model(find_profiled_model(command, profile, member.spawner(), console), ranks, leader,
              console);
  const std::vector<std::string> uuids = load_stages(command, scenario, verdict, ranks, leader);
  check_devices(command, verdict, uuids, ranks, hosts, console);
  PipelineRun run{stream(verdict, ranks, leader)};
  const letter::CheckOutputs check{placed_stages(verdict),
                                   rounding_of(scenario, verdict.stages, ranks, hosts)};
  run.difference = leader.ask_each({ranks.back()}, check).at(ranks.back()).text;
  return report(command, scenario, verdict, run);
}

}  // namespace

int run_on_ranks(const VerifyCommand& command, Console& console) {
  Member member(command, console);
  return run_job(member, command.timeout_s, [&](Leader& leader, Console& lead_console) {
    return verify(command, member, leader, lead_console);
  });
}

}  // namespace shardprof::fleet
