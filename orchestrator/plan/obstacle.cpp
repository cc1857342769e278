#include "orchestrator/plan/obstacle.hpp"

#include <fmt/format.h>

#include <cmath>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/plan/planner.hpp"

namespace shardprof {
namespace {

/// The next size above it that prints exactly, so that a user who types it has enough.
double rounded_up(double bytes) {
  const double unit = std::max(1.0, std::pow(10, std::floor(std::log10(bytes + 1)) - 2));
  return (std::floor(bytes / unit) + 1) * unit;
}

/// The stage that comes nearest to fitting, among those that hold some layers.
struct Squeeze {
  double lacking_bytes = unlimited;
  const HostType* type = nullptr;
};

/// For the layers between each two cuts. More layers can take less memory, by a smaller buffer.
std::vector<Squeeze> find_squeezes(const Problem& problem, const std::vector<int>& cuts) {
  std::vector<Squeeze> squeezes(cuts.size() - 1);
  for (const HostType& type : problem.types) {
    for (std::size_t from = 0; from < squeezes.size() && !type.hosts.empty(); ++from) {
      StageMemory memory(problem, type.capacity, cuts[from] + 1);
      std::vector<double> needs;
      for (std::size_t to = from + 1; to < cuts.size(); ++to) {
        memory.extend_to(cuts[to]);
        needs.push_back(memory.bytes());
      }
      double lacking = unlimited;
      for (std::size_t i = needs.size(); i-- > 0;) {
        lacking = std::min(lacking, needs[i] - type.capacity.memory_bytes);
        if (lacking < squeezes[from + i].lacking_bytes) squeezes[from + i] = {lacking, &type};
      }
    }
  }
  return squeezes;
}

/// The least that every host needs added. With enough, one host holds the whole model.
double lacking_bytes(const Problem& problem) {
  constexpr double precision = 1e-3;
  double low = 0;
  double high = unlimited;
  for (const HostType& type : problem.types) {
    if (type.hosts.empty()) continue;
    StageMemory memory(problem, type.capacity, 1);
    memory.extend_to(problem.layers());
    high = std::min(high, memory.bytes() - type.capacity.memory_bytes + 1);
  }
  while (high - low > std::max(1.0, precision * high)) {
    const double middle = (low + high) / 2;
    (fits_with(problem, middle) ? high : low) = middle;
  }
  return high;
}

std::string explain_total(const Problem& problem) {
  const double lacking = lacking_bytes(problem);
  const std::string hosts = counted(problem.usable_hosts(), "host");
  if (problem.types.size() > 1) {
    return fmt::format("the model needs {} more memory on each of {}, or more hosts",
                       format_bytes(rounded_up(lacking)), hosts);
  }
  const double given = problem.types[0].capacity.memory_bytes;
  return fmt::format(
      "on {} the model needs {} of memory each, but they have {}; add memory or hosts", hosts,
      format_bytes(rounded_up(given + lacking)), format_bytes(given));
}

}  // namespace

std::string explain_obstacle(const Problem& problem, const std::vector<std::string>& names) {
  const std::vector<int> cuts = problem.cuts();
  const std::vector<Squeeze> squeezes = find_squeezes(problem, cuts);
  const auto worst = std::ranges::max_element(squeezes, {}, &Squeeze::lacking_bytes);
  if (worst->lacking_bytes < 0) return explain_total(problem);

  const auto at = static_cast<std::size_t>(worst - squeezes.begin());
  const LayerRange layers{cuts[at] + 1, cuts[at + 1]};
  const std::string& name = names[layers.first - 1];
  const double given = worst->type->capacity.memory_bytes;
  const auto others =
      std::ranges::count_if(squeezes, [](const Squeeze& one) { return one.lacking_bytes >= 0; }) -
      1;
  return fmt::format(
      "a stage with {}{} needs at least {} of memory, but {} has {}{}; add memory, or profile a "
      "smaller batch or finer layers",
      to_string(layers), name.empty() ? "" : " (" + name + ")",
      format_bytes(given + worst->lacking_bytes),
      problem.types.size() > 1 ? worst->type->name + ", which comes nearest," : "a host",
      format_bytes(given),
      others > 0 ? ", which is also too little for " + counted(others, "other layer") : "");
}

}  // namespace shardprof
