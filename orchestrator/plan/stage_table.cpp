#include "orchestrator/plan/stage_table.hpp"

#include <cmath>
#include <fmt/format.h>
#include <ranges>

#include "common/error.hpp"
#include "common/limits.hpp"

namespace shardprof {

void check_plan_size(std::size_t cuts, std::size_t kinds, std::size_t overlapping_kinds) {
  if (kinds * cuts * cuts > limits::plan_moves) {
    throw Error(
        fmt::format("{} places to cut on {} types of host are past the planner's limit; use fewer, "
                    "larger layers",
                    cuts, kinds));
  }
  if (overlapping_kinds * (cuts * cuts / 2) > limits::plan_times) {
    throw Error(fmt::format(
        "{} places to cut on GPUs are past the planner's limit; use fewer, larger layers", cuts));
  }
}

void Moves::add_ends(std::size_t kind, const CutSet& starts, CutSet& reached) const {
  std::size_t done_to = 0;
  for_each_cut(starts, [&](std::size_t from) {
    const Ends& own = ends[kind][from];
    for (std::size_t to = std::max(done_to, from) + 1; to <= own.last(); ++to) {
      if (linked[kind][to] && own.has(to)) reached.set(to);
    }
    done_to = std::max(done_to, own.all_to);
  });
}

StageTable::StageTable(const Problem& problem, double more_bytes)
    : cuts_(problem.cuts()), most_stages_(std::min<std::size_t>(problem.usable_hosts(), goal())) {
  std::vector<const Capacity*> capacities;
  std::vector<std::vector<Stage>> hosts_by_kind;
  std::size_t overlapping = 0;
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    const auto& [name, hosts, capacity] = problem.types[type];
    if (hosts.empty()) continue;
    std::size_t kind = 0;
    while (kind < capacities.size() && *capacities[kind] != capacity) ++kind;
    if (kind == capacities.size()) {
      capacities.push_back(&capacity);
      hosts_by_kind.emplace_back();
      overlapping += StageModel::is_additive(capacity) ? 0 : 1;
      check_plan_size(goal(), capacities.size(), overlapping);
    }
    for (const std::string& host : hosts) hosts_by_kind[kind].push_back({type, host});
  }
  for (const Capacity* capacity : capacities) {
    kinds_.push_back(kind_of(problem, *capacity, more_bytes));
    kinds_.back().hosts = std::move(hosts_by_kind[kinds_.size() - 1]);
  }
}

void StageTable::find_fitting_ends(const Problem& problem, const Capacity& capacity,
                                   double memory_bytes, double largest_buffer_bytes,
                                   Kind& kind) const {
  const bool is_additive = StageModel::is_additive(capacity);
  const auto surely_fits = [&](const StageModel& stage) {
    return stage.least_bytes() + largest_buffer_bytes < memory_bytes;
  };
  kind.fitting_ends.resize(goal());
  kind.overlapped.resize(is_additive ? 0 : goal());
  // Neighbouring starts share most of their layers: those of a stage that fits wherever it ends.
  std::optional<StageModel> shared;
  std::size_t shared_to = 0;
  for (std::size_t from = goal(); from-- > 0;) {
    if (shared) shared->extend_back_to(cuts_[from] + 1);
    if (shared && !surely_fits(*shared)) shared.reset();
    StageModel stage =
        shared.value_or(StageModel(problem, capacity, {cuts_[from] + 1, cuts_[from + 1]}));
    Ends& ends = kind.fitting_ends[from] = {shared ? shared_to : from};
    std::size_t sure_to = from;
    while (ends.last() < goal()) {
      stage.extend_to(cuts_[ends.last() + 1]);
      if (stage.least_bytes() >= memory_bytes) break;
      ends.add(stage.bytes() < memory_bytes);
      if (surely_fits(stage)) sure_to = ends.last();
      if (!is_additive) kind.overlapped[from].push_back(ticks(stage.summed_s()));
    }
    if (shared || !is_additive || sure_to == from) continue;
    // With this much to spare, renewing it costs about as much as the walks past its end.
    const auto spare =
        static_cast<std::size_t>(sure_to == goal() ? 0 : std::sqrt(sure_to - from - 1));
    shared_to = sure_to - spare;
    shared.emplace(problem, capacity, LayerRange{cuts_[from] + 1, cuts_[shared_to]});
  }
}

StageTable::Kind StageTable::kind_of(const Problem& problem, const Capacity& capacity,
                                     double more_bytes) const {
  Kind kind{.elapsed = {0}, .copy_out = {0}, .link = {0}};
  double largest_buffer_bytes = 0;
  for (std::size_t from = 0; from < goal(); ++from) {
    const StageModel stage(problem, capacity, {cuts_[from] + 1, cuts_[from + 1]});
    kind.elapsed.push_back(kind.elapsed.back() + ticks(stage.summed_s()));
    kind.copy_in.push_back(ticks(stage.copy_in_s()));
    kind.copy_out.push_back(ticks(stage.copy_out_s()));
    kind.link.push_back(ticks(stage.send_s()));
    largest_buffer_bytes = std::max(largest_buffer_bytes, stage.bytes() - stage.least_bytes());
  }
  for (const auto& [range, cost] : capacity.ranges) {
    const auto from = std::ranges::lower_bound(cuts_, range.first - 1);
    const auto to = std::ranges::lower_bound(cuts_, range.last);
    if (*from != range.first - 1 || *to != range.last) continue;
    kind.measured[from - cuts_.begin()][to - cuts_.begin()] =
        ticks(StageModel(problem, capacity, range).layers_s());
  }
  find_fitting_ends(problem, capacity, capacity.memory_bytes + more_bytes, largest_buffer_bytes,
                    kind);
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
  if (const auto ends = kind.measured.find(move.from);
      ends != kind.measured.end() && ends->second.contains(move.to))
    return ends->second.at(move.to);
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

Ends StageTable::ends_within(Ticks limit, std::size_t kind, std::size_t from,
                             Ticks longest_copy_out, Moves& moves) const {
  const Ends& fitting = kinds_[kind].fitting_ends[from];
  const auto before_copy_out = [&](std::size_t to) {
    return kinds_[kind].copy_in[from] + of_layers({kind, from, to});
  };
  const auto surely_within = std::views::iota(from + 1, fitting.all_to + 1);
  const bool grows = !kinds_[kind].measured.contains(from);
  const auto is_sure = [&](std::size_t to) {
    return grows && before_copy_out(to) + longest_copy_out <= limit;
  };
  const auto first_unsure = std::ranges::partition_point(surely_within, is_sure);
  Ends ends{first_unsure == surely_within.end() ? fitting.all_to : *first_unsure - 1};
  if (ends.all_to > from) {
    moves.slowest = std::max(moves.slowest, before_copy_out(ends.all_to) + longest_copy_out);
  }
  for (std::size_t to = ends.all_to + 1; to <= fitting.last(); ++to) {
    if (grows && before_copy_out(to) > limit) {
      moves.next = std::min(moves.next, before_copy_out(to));
      break;
    }
    const Ticks taken = compute({kind, from, to});
    ends.add(fitting.has(to) && taken <= limit);
    if (!fitting.has(to)) continue;
    if (taken > limit) moves.next = std::min(moves.next, taken);
    if (taken <= limit) moves.slowest = std::max(moves.slowest, taken);
  }
  return ends;
}

Moves StageTable::moves_within(Ticks limit) const {
  Moves moves;
  for (std::size_t kind = 0; kind < kinds(); ++kind) {
    const Ticks longest_copy_out = std::ranges::max(kinds_[kind].copy_out);
    CutSet& linked = moves.linked.emplace_back(cut_count());
    std::vector<Ends>& ends = moves.ends.emplace_back();
    for (std::size_t cut = 0; cut < cut_count(); ++cut) {
      const Ticks transfer = link(kind, cut);
      linked[cut] = transfer <= limit;
      if (linked[cut]) moves.slowest = std::max(moves.slowest, transfer);
      if (!linked[cut]) moves.next = std::min(moves.next, transfer);
      ends.push_back(linked[cut] && cut < goal()
                         ? ends_within(limit, kind, cut, longest_copy_out, moves)
                         : Ends{cut});
      moves.longest = std::max(moves.longest, ends.back().last() - cut);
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
