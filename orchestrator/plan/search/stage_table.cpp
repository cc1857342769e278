#include "orchestrator/plan/search/stage_table.hpp"

#include <cmath>
#include <fmt/format.h>
#include <ranges>

#include "common/error.hpp"
#include "common/limits.hpp"

namespace shardprof {

namespace {

std::vector<Ends> fitting_ends(const Problem& problem, const Capacity& capacity,
                               const std::vector<int>& cuts, double memory_bytes) {
  const std::size_t goal = cuts.size() - 1;
  const auto part = [&](std::size_t from) {
    return StageModel(problem, capacity, {cuts[from] + 1, cuts[from + 1]});
  };
  double largest_buffer_bytes = 0;
  for (std::size_t from = 0; from < goal; ++from) {
    const StageModel stage = part(from);
    largest_buffer_bytes = std::max(largest_buffer_bytes, stage.bytes() - stage.least_bytes());
  }
  const auto surely_fits = [&](const StageModel& stage) {
    return stage.least_bytes() + largest_buffer_bytes < memory_bytes;
  };
  std::vector<Ends> all(goal);
  // Neighbouring starts share most of their layers: those of a stage that fits wherever it ends.
  std::optional<StageModel> shared;
  std::size_t shared_to = 0;
  for (std::size_t from = goal; from-- > 0;) {
    if (shared) shared->extend_back_to(cuts[from] + 1);
    if (shared && !surely_fits(*shared)) shared.reset();
    StageModel stage = shared ? *shared : part(from);
    Ends& ends = all[from] = {shared ? shared_to : from};
    std::size_t sure_to = from;
    while (ends.last() < goal) {
      stage.extend_to(cuts[ends.last() + 1]);
      if (stage.least_bytes() >= memory_bytes) break;
      ends.add(stage.bytes() < memory_bytes);
      if (surely_fits(stage)) sure_to = ends.last();
    }
    if (shared || sure_to == from) continue;
    // With this much to spare, renewing it costs about as much as the walks past its end.
    const auto spare =
        static_cast<std::size_t>(sure_to == goal ? 0 : std::sqrt(sure_to - from - 1));
    shared_to = sure_to - spare;
    shared.emplace(problem, capacity, LayerRange{cuts[from] + 1, cuts[shared_to]});
  }
  return all;
}

}  // namespace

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

HostKinds::HostKinds(const std::vector<const Problem*>& problems)
    : cuts_(problems.at(0)->cuts()),
      most_stages_(std::min<std::size_t>(problems[0]->usable_hosts(), goal())) {
  const std::vector<HostType>& types = problems[0]->types;
  std::size_t overlapping = 0;
  for (std::size_t type = 0; type < types.size(); ++type) {
    if (types[type].hosts.empty()) continue;
    std::size_t kind = 0;
    const auto is_alike = [&](const Problem* one) {
      return one->types[type_of(kind)].capacity == one->types[type].capacity;
    };
    while (kind < kinds() && !std::ranges::all_of(problems, is_alike)) ++kind;
    if (kind == kinds()) {
      hosts_.emplace_back();
      overlapping += StageModel::is_additive(types[type].capacity) ? 0 : 1;
      check_plan_size(goal(), kinds(), overlapping);
    }
    kinds_[type] = kind;
    for (const std::string& host : types[type].hosts) hosts_[kind].push_back({type, host});
  }
}

Stages HostKinds::stages_of(const Route& route) const {
  Stages stages;
  std::vector<std::size_t> used(kinds());
  for (const Move& move : route) {
    stages.push_back(hosts_[move.kind].at(used[move.kind]++));
    stages.back().layers = {cuts_[move.from] + 1, cuts_[move.to]};
  }
  return stages;
}

StageTimes::StageTimes(const Problem& problem, const Capacity& capacity,
                       const std::vector<int>& cuts, double more_bytes) {
  const bool is_additive = StageModel::is_additive(capacity);
  for (std::size_t from = 0; from + 1 < cuts.size(); ++from) {
    StageModel stage(problem, capacity, {cuts[from] + 1, cuts[from + 1]});
    elapsed_.push_back(elapsed_.back() + ticks(stage.summed_s()));
    copy_in_.push_back(ticks(stage.copy_in_s()));
    copy_out_.push_back(ticks(stage.copy_out_s()));
    link_.push_back(ticks(stage.send_s()));
    return_link_ = ticks(stage.return_s());
    if (is_additive) continue;
    std::vector<Ticks>& times = overlapped_.emplace_back();
    for (const int end : std::span(cuts).subspan(from + 1)) {
      stage.extend_to(end);
      if (static_cast<double>(stage.weights_bytes()) >= capacity.memory_bytes + more_bytes) break;
      times.push_back(ticks(stage.summed_s()));
    }
  }
  for (const auto& [range, cost] : capacity.ranges) {
    const auto from = std::ranges::lower_bound(cuts, range.first - 1);
    const auto to = std::ranges::lower_bound(cuts, range.last);
    if (*from != range.first - 1 || *to != range.last) continue;
    measured_[from - cuts.begin()][to - cuts.begin()] =
        ticks(StageModel(problem, capacity, range).layers_s());
  }
  if (elapsed_.back() > ticks(limits::plan_seconds)) {
    throw Error(
        fmt::format("the layers' times sum to over {:g} s, which is past the planner's limit",
                    limits::plan_seconds));
  }
}

Ticks StageTimes::before_copy_out(std::size_t from, std::size_t to) const {
  if (const auto ends = measured_.find(from); ends != measured_.end() && ends->second.contains(to))
    return copy_in_[from] + ends->second.at(to);
  return copy_in_[from] +
         (overlapped_.empty() ? elapsed_[to] - elapsed_[from] : overlapped_[from][to - from - 1]);
}

std::size_t StageTimes::size() const {
  std::size_t count = elapsed_.size() + copy_in_.size() + copy_out_.size() + link_.size();
  for (const std::vector<Ticks>& times : overlapped_) count += times.size();
  return count;
}

PassTable pass_table(const Problem& problem, const HostKinds& hosts, double more_bytes) {
  PassTable table;
  for (std::size_t kind = 0; kind < hosts.kinds(); ++kind)
    table.emplace_back(problem, problem.types[hosts.type_of(kind)].capacity, hosts.cuts(),
                       more_bytes);
  return table;
}

FitTable fit_table(const Problem& problem, const HostKinds& hosts, double more_bytes) {
  FitTable table;
  for (std::size_t kind = 0; kind < hosts.kinds(); ++kind) {
    const Capacity& capacity = problem.types[hosts.type_of(kind)].capacity;
    table.push_back(
        fitting_ends(problem, capacity, hosts.cuts(), capacity.memory_bytes + more_bytes));
  }
  return table;
}

StageTable::StageTable(const Problem& problem, double more_bytes)
    : HostKinds({&problem}),
      times_(pass_table(problem, *this, more_bytes)),
      fitting_(fit_table(problem, *this, more_bytes)) {}

Ticks StageTable::bottleneck(const Route& route) const {
  Ticks slowest = 0;
  for (const Move& move : route)
    slowest =
        std::max({slowest, compute(move), link(move.kind, move.from), link(move.kind, move.to)});
  return slowest;
}

Ends StageTable::ends_within(Ticks limit, std::size_t kind, std::size_t from,
                             Ticks longest_copy_out, Moves& moves) const {
  const Ends& fitting = fitting_[kind][from];
  const auto before_copy_out = [&](std::size_t to) {
    return times_[kind].before_copy_out(from, to);
  };
  const auto surely_within = std::views::iota(from + 1, fitting.all_to + 1);
  const bool grows = times_[kind].grows(from);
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
    const Ticks longest_copy_out = times_[kind].longest_copy_out();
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

}  // namespace shardprof
