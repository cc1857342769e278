#include "orchestrator/plan/stage_table.hpp"

#include <cmath>
#include <fmt/format.h>

#include "common/error.hpp"
#include "common/limits.hpp"

namespace shardprof {
namespace {

Ticks ticks(double seconds) { return std::round(seconds * ticks_per_s); }

}  // namespace

StageTable::StageTable(const Problem& problem, double more_bytes)
    : cuts_(problem.cuts()), most_stages_(std::min<std::size_t>(problem.usable_hosts(), goal())) {
  std::vector<const Capacity*> known;
  std::uint64_t times = 0;
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    const auto& [name, hosts, capacity] = problem.types[type];
    if (hosts.empty()) continue;
    std::size_t kind = 0;
    while (kind < known.size() && *known[kind] != capacity) ++kind;
    if (kind == known.size()) {
      if ((kind + 1) * goal() * goal() > limits::plan_moves) {
        throw Error(
            fmt::format("{} places to cut on over {} types of host are past the planner's "
                        "limit; use fewer, larger layers",
                        goal(), kind));
      }
      if (!StageModel::is_additive(capacity)) times += goal() * goal() / 2;
      if (times > limits::plan_times) {
        throw Error(fmt::format(
            "{} places to cut on GPUs are past the planner's limit; use fewer, larger layers",
            goal()));
      }
      known.push_back(&capacity);
      kinds_.push_back(kind_of(problem, capacity, more_bytes));
    }
    for (const std::string& host : hosts) kinds_[kind].hosts.push_back({type, host});
  }
}

StageTable::Kind StageTable::kind_of(const Problem& problem, const Capacity& capacity,
                                     double more_bytes) const {
  const double memory_bytes = capacity.memory_bytes + more_bytes;
  const bool is_additive = StageModel::is_additive(capacity);
  Kind kind{.elapsed = {0}, .copy_out = {0}, .link = {0}};
  for (std::size_t from = 0; from < goal(); ++from) {
    StageModel stage(problem, capacity, {cuts_[from] + 1, cuts_[from + 1]});
    kind.elapsed.push_back(kind.elapsed.back() + ticks(stage.layers_s()));
    kind.copy_in.push_back(ticks(stage.copy_in_s()));
    kind.copy_out.push_back(ticks(stage.copy_out_s()));
    kind.link.push_back(ticks(stage.send_s()));

    CutSet& ends = kind.fitting_ends.emplace_back(cut_count());
    if (!is_additive) kind.overlapped.emplace_back();
    for (std::size_t to = from + 1; to < cut_count(); ++to) {
      stage.extend_to(cuts_[to]);
      if (stage.least_bytes() >= memory_bytes) break;
      ends[to] = stage.bytes() < memory_bytes;
      if (!is_additive) kind.overlapped.back().push_back(ticks(stage.layers_s()));
    }
  }
  if (kind.elapsed.back() > ticks(limits::plan_seconds)) {
    throw Error(
        fmt::format("the layers' times sum to over {:g} s, which is past the planner's limit",
                    limits::plan_seconds));
  }
  return kind;
}

std::size_t StageTable::hosts(std::size_t kind) const {
  return std::min(kinds_[kind].hosts.size(), most_stages_);
}

Ticks StageTable::of_layers(const Move& move) const {
  const Kind& kind = kinds_[move.kind];
  return kind.overlapped.empty() ? kind.elapsed[move.to] - kind.elapsed[move.from]
                                 : kind.overlapped[move.from][move.to - move.from - 1];
}

Ticks StageTable::compute(const Move& move) const {
  const Kind& kind = kinds_[move.kind];
  return kind.copy_in[move.from] + of_layers(move) + kind.copy_out[move.to];
}

Ticks StageTable::time(const Move& move) const {
  return std::max({compute(move), link(move.kind, move.from), link(move.kind, move.to)});
}

Ticks StageTable::bottleneck(const Route& route) const {
  Ticks slowest = 0;
  for (const Move& move : route) slowest = std::max(slowest, time(move));
  return slowest;
}

Moves StageTable::moves_within(Ticks limit) const {
  Moves moves{.ends = {kinds(), std::vector(cut_count(), CutSet(cut_count()))}};
  for (std::size_t kind = 0; kind < kinds(); ++kind) {
    for (std::size_t from = 0; from < goal(); ++from) {
      const CutSet& fitting = kinds_[kind].fitting_ends[from];
      for (auto to = fitting.find_next(from); to != CutSet::npos; to = fitting.find_next(to)) {
        if (const Ticks least = of_layers({kind, from, to}); least > limit) {
          moves.next = std::min(moves.next, least);
          break;
        }
        if (const Ticks taken = time({kind, from, to}); taken > limit) {
          moves.next = std::min(moves.next, taken);
        } else {
          moves.ends[kind][from].set(to);
          moves.slowest = std::max(moves.slowest, taken);
          ++moves.count;
        }
      }
    }
  }
  return moves;
}

Stages StageTable::stages_of(const Route& route) const {
  Stages stages;
  std::vector<std::size_t> used(kinds());
  for (const Move& move : route) {
    stages.push_back(kinds_[move.kind].hosts.at(used[move.kind]++));
    stages.back().layers = {cuts_[move.from] + 1, cuts_[move.to]};
  }
  return stages;
}

}  // namespace shardprof
