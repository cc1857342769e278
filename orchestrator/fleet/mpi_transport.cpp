// A pipeline whose stages run on the ranks of a fleet.

#include <algorithm>
#include <fmt/format.h>
#include <set>

#include "orchestrator/base/units.hpp"
#include "orchestrator/fleet/fleet.hpp"
#include "orchestrator/fleet/leader.hpp"
#include "orchestrator/fleet/share_model.hpp"

namespace shardprof::fleet {
namespace {

class MpiTransport final : public Transport {
 public:
  MpiTransport(Leader& leader, Spawner& spawner, int pipeline, Console& console)
      : leader_(leader),
        hosts_(leader.hosts()),
        spawner_(spawner),
        pipeline_(pipeline),
        console_(console) {}

  Transfers transfers() const override { return Transfers::as_planned; }
  int queues_per_link() const override { return 2; }  // one on either host
  bool is_one_machine() const override {
    return std::ranges::all_of(ranks_, [&](int rank) {
      return hosts_[rank].self.machine == hosts_[ranks_.front()].self.machine;
    });
  }
  Spawner& spawner() override { return spawner_; }

  std::vector<std::string> place(const Pipeline& pipeline,
                                 std::vector<PlacedStage>& stages) override {
    std::map<std::string, std::vector<std::size_t>> by_machine;
    ranks_.clear();
    // Only a cluster file knows the hosts' names. Without one they are the ranks in order.
    knows_names_ = !pipeline.request.cluster.empty();
    for (PlacedStage& stage : stages) {
      const Host& host =
          hosts_[ranks_.emplace_back(rank_for(stage.place.host, pipeline.scenario.problem))];
      stage.place.host = host.name;
      stage.place.cpus = host.self.cpus;
      by_machine[host.self.machine].push_back(ranks_.size() - 1);
      warn_of_other_cpu(pipeline.scenario.profiles[stage.type], host.self.cpu, "on " + host.name,
                        console_);
    }

    std::vector<std::string> shortages;
    for (const auto& [machine, together] : by_machine) {
      const std::string names =
          join(together, ", ", [&](std::size_t i) { return stages[i].place.host; });
      std::map<int, double> loads;  // threads, by CPU
      double needed_bytes = 0;
      for (const std::size_t i : together) {
        const Place& place = stages[i].place;
        for (const int cpu : place.cpus)
          loads[cpu] += place.threads / static_cast<double>(place.cpus.size());
        needed_bytes += stages[i].resident_bytes;
      }
      if (std::ranges::any_of(loads, [](const auto& load) { return load.second > 1 + 1e-9; })) {
        shortages.push_back(
            fmt::format("on {} the profile's threads would share CPUs; start the ranks "
                        "as they were profiled, or give each its own with --cpus",
                        names));
      }
      shortages.push_back(memory_shortage(needed_bytes,
                                          hosts_[ranks_[together[0]]].self.available_bytes,
                                          "the machine of " + names));
    }
    return shortages;
  }

  std::vector<std::string> load(const ProfileSetup& setup,
                                std::vector<PlacedStage>& stages) override {
    std::map<int, std::set<int>> layers;
    std::map<int, rpc::LoadStage> requests;
    for (std::size_t i = 0; i < stages.size(); ++i) {
      leader_.give_role(ranks_[i], stage_name(i, stages[i].layers));
      requests[ranks_[i]] = {stages[i], pipeline_};
      std::vector<Job> own{{.range = stages[i].layers}};
      for (const LayerRange& later : stages[i].later_stages) own.push_back({.range = later});
      layers[ranks_[i]] = layers_of(own);
    }
    LayerSender sender(setup, leader_, spawner_, console_);
    sender.send_layers(layers);
    for (const int rank : ranks_) sender.send_inputs(rank, 1, *setup.inputs.at(1));
    const auto devices = leader_.ask(std::move(requests));

    // Ranks can number one GPU differently, and different ones alike, as they do under Slurm.
    std::vector<std::string> shortages;
    std::set<std::pair<std::string, std::string>> taken;
    for (std::size_t i = 0; i < stages.size(); ++i) {
      const auto& [device, uuid] = devices.at(ranks_[i]);
      const std::string& hostname = hosts_[ranks_[i]].self.hostname;
      stages[i].place.device = device;
      if (device == "cpu" ||
          (uuid.empty() ? taken.emplace(hostname, device) : taken.emplace("", uuid)).second)
        continue;
      shortages.push_back(
          fmt::format("two stages are on {} of {}; give each its own", device, hostname));
    }
    return shortages;
  }

  std::vector<msg::Streamed> stream(const msg::Stream& request) override {
    std::map<int, rpc::RunStage> requests;
    for (std::size_t i = 0; i < ranks_.size(); ++i) {
      requests[ranks_[i]].stream = stream_for(request, i, ranks_.size());
      requests[ranks_[i]].pipeline = pipeline_;
    }
    std::map<std::pair<int, int>, int> lanes;
    for (const msg::Queue& queue : queues_of(request, ranks_.size())) {
      const int from = ranks_[queue.from % ranks_.size()];
      const int to = ranks_[queue.to % ranks_.size()];
      const int lane = lanes[{from, to}]++;
      requests[from].queues.push_back({{true, queue}, to, lane});
      requests[to].queues.push_back({{false, queue}, from, lane});
    }
    const auto replies = leader_.ask(std::move(requests));
    std::vector<msg::StreamedStages> hosts;
    hosts.reserve(ranks_.size());
    for (const int rank : ranks_) hosts.push_back(replies.at(rank));
    return by_stage(hosts);
  }

  std::vector<double> time_reference() override {
    std::vector<double> times;
    times.reserve(ranks_.size());
    for (const int rank : ranks_)
      times.push_back(leader_.ask_each({rank}, rpc::TimeReference{pipeline_}).at(rank).seconds);
    return times;
  }

  /// Each host runs its own layers, as no other need hold them or round as it does. The values pass
  /// through this rank, and not through the pipeline's queues.
  std::string check_outputs(const msg::Tokens& tokens) override {
    rpc::Chained chained;
    for (const int rank : ranks_) {
      chained =
          leader_.ask_each({rank}, rpc::CheckOutputs{std::move(chained.values), tokens, pipeline_})
              .at(rank);
    }
    return chained.difference;
  }

 private:
  int rank_for(const std::string& host, const Problem& problem) const {
    if (knows_names_) return rank_of(host, hosts_);
    std::vector<std::string> listed;
    for (const HostType& type : problem.types)
      std::ranges::copy(type.hosts, std::back_inserter(listed));
    const auto rank = std::ranges::find(listed, host) - listed.begin();
    if (rank < std::ssize(hosts_)) return static_cast<int>(rank);
    throw UsageError(fmt::format("the plan is for {}, but only {} were started",
                                 counted(std::ssize(listed), "host"),
                                 counted(std::ssize(hosts_), "rank")));
  }

  Leader& leader_;
  const Hosts& hosts_;
  Spawner& spawner_;
  bool knows_names_ = false;
  int pipeline_;
  Console& console_;
  std::vector<int> ranks_;  // by stage
};

}  // namespace

int verify_on_fleet(const VerifyRequest& request, const RankOptions& rank,
                    const std::function<int(const Verdict&)>& report, Console& console) {
  const auto start = [&] { return std::make_unique<RankServer>(request, rank, console); };
  const auto lead = [&](Leader& leader, RankServer& server, Console& lead_console) {
    int pipelines = 0;
    const auto new_transport = [&] {
      return std::make_unique<MpiTransport>(leader, server.spawner(), pipelines++, lead_console);
    };
    return report(verify(request, new_transport, lead_console));
  };
  return run_job(start, request.timeout_s, console, lead);
}

}  // namespace shardprof::fleet
