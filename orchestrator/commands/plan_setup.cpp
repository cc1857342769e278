#include "orchestrator/commands/plan_setup.hpp"

#include <fmt/format.h>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/plan/obstacle.hpp"
#include "orchestrator/scenario/consumers.hpp"
#include "orchestrator/scenario/from_results.hpp"
#include "orchestrator/scenario/python_memory.hpp"

namespace shardprof {
namespace {

/// One file stands for so many equal hosts; several stand for one host each.
Cluster cluster_of_files(const std::vector<std::string>& files, std::optional<int> stages) {
  if (files.size() == 1) return {{"host", files[0], {}, numbered_hosts("host", stages.value())}};
  Cluster cluster;
  for (const std::string& file : files) {
    std::string name = fs::path(file).stem().string();
    while (std::ranges::count(cluster, name, &ClusterType::name) > 0) {
      name += fmt::format("-{}", cluster.size());
    }
    cluster.push_back({name, file, {}, {name}});
  }
  return cluster;
}

/// The files go in order to the types that name none; a single one goes to all of those.
Cluster cluster_with_files(const std::string& path, const std::vector<std::string>& files) {
  Cluster cluster = read_cluster(path);
  std::erase_if(cluster, [](const ClusterType& type) { return type.hosts.empty(); });
  const auto lacking = std::ranges::count(cluster, fs::path(), &ClusterType::results);
  if (lacking != std::ssize(files) && (lacking == 0 || files.size() != 1)) {
    throw Error(fmt::format(
        "{} has {} without `results`, and the command line has {}; give each type its results",
        path, counted(lacking, "type"), counted(std::ssize(files), "results file")));
  }
  std::size_t next = 0;
  for (ClusterType& type : cluster) {
    if (type.results.empty()) type.results = files[next++ % files.size()];
  }
  return cluster;
}

Scenario read_sources(const PlanOptions& options, std::vector<std::string>& warnings) {
  if (options.reads_pipeedge_files()) {
    if (!fs::exists(options.pipeedge.models_file)) {
      throw Error("there is no " + options.pipeedge.models_file +
                  "; name a results file, a --cluster, or PipeEdge's files with -M, -T and -D");
    }
    return scenario_from_pipeedge(options.pipeedge, options.queues, warnings);
  }
  Cluster cluster = options.cluster.empty() ? cluster_of_files(options.results, options.stages)
                                            : cluster_with_files(options.cluster, options.results);
  for (const auto& [flag, field] : {std::pair{"--memory", &Resources::memory_bytes},
                                    {"--bandwidth", &Resources::bytes_per_s},
                                    {"--latency", &Resources::latency_s},
                                    {"--runtime-memory", &Resources::runtime_bytes}}) {
    const auto has_its_own = [&](const ClusterType& type) {
      return (type.resources.*field).has_value();
    };
    if (options.resources.*field && std::ranges::all_of(cluster, has_its_own)) {
      warnings.push_back(
          fmt::format("{} has no effect, as every type in {} has its own", flag, options.cluster));
    }
  }
  for (ClusterType& type : cluster) type.resources.fill_from(options.resources);
  return scenario_from_results(cluster, options.queues, warnings);
}

}  // namespace

Scenario read_scenario(const PlanOptions& options, Console& console) {
  std::vector<std::string> warnings;
  Scenario scenario = read_sources(options, warnings);
  if (options.stages) scenario.problem.most_stages = *options.stages;
  restrict_cuts(scenario, options.cuts_for, warnings);
  if (const std::string note = allow_for_python(scenario, warnings); !note.empty())
    console.note(note);
  for (const std::string& warning : warnings) console.warning(warning);
  return scenario;
}

Plan plan_or_explain(const Scenario& scenario, Console& console) {
  const Problem& problem = scenario.problem;
  Plan plan = find_plan(problem);
  if (plan.stages.empty()) {
    const bool is_proven = plan.bound_s.value_or(unlimited) == unlimited;
    throw Error((is_proven
                     ? "no plan fits: "
                     : "no plan was found, though the problem is too large to rule one out: ") +
                explain_obstacle(problem, scenario.names));
  }
  if (std::ssize(plan.stages) < problem.usable_hosts() && !plan.bound_s) {
    console.note(fmt::format("the plan uses {} of {}, as more would be no faster",
                             plan.stages.size(), counted(problem.usable_hosts(), "host")));
  }
  return plan;
}

}  // namespace shardprof
