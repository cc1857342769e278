// A best-first search over routes from the first cut.
//
// A table gives, for each cut and each selection of hosts already used, the least latency and the
// shortest round that the rest of a route can have. With those, each partial route has an estimate
// that none of its completions can beat, so the first whole route to come up is the best.

#include "orchestrator/plan/timing_search.hpp"

#include <array>
#include <map>
#include <queue>
#include <tuple>

#include "orchestrator/plan/search.hpp"

namespace shardprof {
namespace {

/// Of a stage, a part of a route or all of one, under one timing.
struct Times {
  Ticks latency = 0;
  Ticks round = 0;

  Times then(const Times& next) const {
    return {latency + next.latency, std::max(round, next.round)};
  }
  bool is_within(const Times& other) const {
    return latency <= other.latency && round <= other.round;
  }
};

/// What one timing's stages and links take on one kind of host.
class KindTimes {
 public:
  KindTimes(const Timing& timing, std::size_t type, const std::vector<int>& cuts)
      : stages_(cuts.size() - 1), links_(cuts.size()) {
    for (std::size_t i = 0; i < timing.passes.size(); ++i) {
      add_passes(*timing.passes[i].first, type, cuts, i == 0 ? 1 : 0, timing.passes[i].second);
    }
  }

  /// Its latency leaves the links out, as they take as long as their slower end.
  Times stage(std::size_t from, std::size_t to) const {
    const Times& own = stages_[from][to - from - 1];
    return {own.latency, std::max({own.round, links_[from].round, links_[to].round})};
  }
  Ticks link(std::size_t cut) const { return links_[cut].latency; }
  Ticks return_link() const { return return_; }

 private:
  void add_passes(const Problem& problem, std::size_t type, const std::vector<int>& cuts,
                  int in_latency, int in_round) {
    const auto add = [&](Times& times, Ticks taken) {
      if (in_latency > 0) times.latency = taken;
      times.round += in_round * taken;
    };
    const Capacity& capacity = problem.types[type].capacity;
    const bool is_additive = StageModel::is_additive(capacity);
    std::vector<Ticks> elapsed{0};
    for (std::size_t from = 0; from < stages_.size(); ++from) {
      const StageModel part(problem, capacity, {cuts[from] + 1, cuts[from + 1]});
      elapsed.push_back(elapsed.back() + ticks(part.summed_s()));
      add(links_[from + 1], ticks(part.send_s()));
      if (in_latency > 0) return_ = ticks(part.return_s());
    }
    for (std::size_t from = 0; from < stages_.size(); ++from) {
      StageModel stage(problem, capacity, {cuts[from] + 1, cuts[from + 1]});
      stages_[from].resize(stages_.size() - from);
      for (std::size_t to = from + 1; to < cuts.size(); ++to) {
        stage.extend_to(cuts[to]);
        const Ticks layers = is_additive && !stage.is_measured() ? elapsed[to] - elapsed[from]
                                                                 : ticks(stage.layers_s());
        add(stages_[from][to - from - 1],
            ticks(stage.copy_in_s()) + layers + ticks(stage.copy_out_s()));
      }
    }
  }

  std::vector<std::vector<Times>> stages_;  // by the cut at which they start, then by length
  std::vector<Times> links_;
  Ticks return_ = 0;
};

/// The objective, and the limit's timing if there is one.
using Timings = std::vector<const Timing*>;

/// A problem's hosts as kinds that are alike under all the timings.
class KindTable {
 public:
  struct Kind {
    std::vector<Stage> hosts;
    std::vector<KindTimes> times;                // by timing
    std::vector<std::vector<std::size_t>> ends;  // by cut: those of the stages from it that fit
    std::size_t link_class = 0;                  // the first type with the same link
  };

  KindTable(const Problem& problem, const Timings& timings)
      : cuts_(problem.cuts()), most_stages_(std::min<std::size_t>(problem.usable_hosts(), goal())) {
    for (std::size_t type = 0; type < problem.types.size(); ++type) {
      const auto& [name, hosts, capacity] = problem.types[type];
      if (hosts.empty()) continue;
      auto kind = std::ranges::find_if(kinds_, [&](const Kind& known) {
        return are_alike(problem, timings, known.hosts[0].type, type);
      });
      if (kind == kinds_.end()) {
        check_plan_size(goal(), kinds_.size() + 1, (kinds_.size() + 1) * 2 * timings.size());
        kind = kinds_.insert(kind, kind_of(problem, timings, type));
      }
      for (const std::string& host : hosts) kind->hosts.push_back({type, host});
    }
  }

  std::size_t kinds() const { return kinds_.size(); }
  const Kind& kind(std::size_t index) const { return kinds_[index]; }
  std::size_t hosts(std::size_t kind) const {
    return std::min(kinds_[kind].hosts.size(), most_stages_);
  }
  std::size_t most_stages() const { return most_stages_; }
  std::size_t goal() const { return cuts_.size() - 1; }

  /// Keeps the quickest kinds, as many as a table of that size has room for. True if that is all.
  bool keep_within(double largest) {
    constexpr std::size_t least_counted_cuts = 64;
    const auto size_of = [&](std::size_t count) {
      double size = static_cast<double>(count) * std::pow(std::max(goal(), least_counted_cuts), 2);
      for (std::size_t kind = 0; kind < count; ++kind) size *= static_cast<double>(hosts(kind) + 1);
      return size;
    };
    if (size_of(kinds()) <= largest) return true;
    std::ranges::stable_sort(
        kinds_, {}, [&](const Kind& one) { return one.times[0].stage(0, goal()).latency; });
    while (!kinds_.empty() && size_of(kinds()) > largest) kinds_.pop_back();
    return false;
  }

  /// With any number of hosts of each kind.
  Times least_times() const {
    std::vector<Times> rest(goal() + 1, {unlimited, unlimited});
    rest.back() = {};
    for (std::size_t from = goal(); from-- > 0;) {
      for (const Kind& one : kinds_) improve(rest[from], one, 0, from, rest.data());
    }
    return rest[0];
  }

  /// By a stage of that kind. `rest` is by the cut at which that ends.
  static void improve(Times& least, const Kind& kind, std::size_t timing, std::size_t from,
                      const Times* rest) {
    const KindTimes& times = kind.times[timing];
    for (const std::size_t to : kind.ends[from]) {
      const Times all = times.stage(from, to).then(rest[to]);
      least = {std::min(least.latency, times.link(from) + all.latency),
               std::min(least.round, all.round)};
    }
  }

  Stages stages_of(const Route& route) const {
    Stages stages;
    std::vector<std::size_t> used(kinds());
    for (const Move& move : route) {
      stages.push_back(kinds_[move.kind].hosts.at(used[move.kind]++));
      stages.back().layers = {cuts_[move.from] + 1, cuts_[move.to]};
    }
    return stages;
  }

 private:
  static bool are_alike(const Problem& problem, const Timings& timings, std::size_t a,
                        std::size_t b) {
    const auto has_same = [&](const Problem* one) {
      return one->types[a].capacity == one->types[b].capacity;
    };
    return has_same(&problem) && std::ranges::all_of(timings, [&](const Timing* timing) {
             return std::ranges::all_of(timing->passes, has_same,
                                        &std::pair<const Problem*, int>::first);
           });
  }

  Kind kind_of(const Problem& problem, const Timings& timings, std::size_t type) const {
    const Capacity& capacity = problem.types[type].capacity;
    Kind kind;
    for (const Timing* timing : timings) kind.times.emplace_back(*timing, type, cuts_);
    for (std::size_t from = 0; from < goal(); ++from) {
      std::vector<std::size_t>& ends = kind.ends.emplace_back();
      StageModel stage(problem, capacity, {cuts_[from] + 1, cuts_[from + 1]});
      for (std::size_t to = from + 1; to <= goal() && stage.least_bytes() < capacity.memory_bytes;
           ++to) {
        stage.extend_to(cuts_[to]);
        if (stage.bytes() < capacity.memory_bytes) ends.push_back(to);
      }
    }
    const auto has_same_link = [&](const HostType& other) {
      return other.capacity.latency_s == capacity.latency_s &&
             other.capacity.bytes_per_s == capacity.bytes_per_s;
    };
    kind.link_class = std::ranges::find_if(problem.types, has_same_link) - problem.types.begin();
    return kind;
  }

  std::vector<int> cuts_;
  std::size_t most_stages_;
  std::vector<Kind> kinds_;
};

class BestFirst {
 public:
  /// `most` has the limit on each timing.
  BestFirst(const KindTable& table, const Timings& timings, std::array<Ticks, 2> most)
      : table_(table), timings_(timings), most_(most), selections_(table) {
    for (std::size_t timing = 0; timing < timings.size(); ++timing) fill_rest(timing);
  }

  /// Empty if there is none, or if it has given up.
  std::optional<Route> run() {
    constexpr std::size_t most_labels = 4'000'000;
    offer({});
    while (!open_.empty()) {
      has_given_up_ = labels_.size() > most_labels;
      if (has_given_up_) break;
      const std::size_t index = open_.top().second;
      open_.pop();
      if (labels_[index].last.to == table_.goal()) return route_to(index);
      if (is_beaten(labels_[index])) continue;
      closed_[state_of(labels_[index])].push_back(index);
      extend(index);
    }
    return std::nullopt;
  }

  bool has_given_up() const { return has_given_up_; }

 private:
  /// A route from the first cut.
  struct Label {
    std::array<Times, 2> times;
    std::size_t selection = 0;
    std::size_t stages = 0;
    std::size_t first_kind = 0;
    Move last;
    std::size_t parent = 0;
  };
  /// The objective's estimate, the stages, and the estimates of its latency and its round.
  using Key = std::tuple<Ticks, std::size_t, Ticks, Ticks>;

  std::size_t place(std::size_t selection, std::size_t cut) const {
    return selection * (table_.goal() + 1) + cut;
  }

  void fill_rest(std::size_t timing) {
    std::vector<Times>& rest = rest_[timing];
    rest.assign(place(selections_.size(), 0), {unlimited, unlimited});
    for (std::size_t selection = selections_.size(); selection-- > 0;) {
      rest[place(selection, table_.goal())] = {};
      if (selections_.hosts(selection) >= table_.most_stages()) continue;
      for (std::size_t kind = 0; kind < table_.kinds(); ++kind) {
        const std::optional<std::size_t> next = selections_.with(selection, kind);
        for (std::size_t from = 0; next && from < table_.goal(); ++from) {
          KindTable::improve(rest[place(selection, from)], table_.kind(kind), timing, from,
                             &rest[place(*next, 0)]);
        }
      }
    }
  }

  /// All that the rest of a route depends on.
  std::tuple<std::size_t, std::size_t, std::size_t> state_of(const Label& label) const {
    return {place(label.selection, label.last.to), table_.kind(label.first_kind).link_class,
            table_.kind(label.last.kind).link_class};
  }

  bool is_beaten(const Label& label) const {
    const auto rivals = closed_.find(state_of(label));
    return rivals != closed_.end() && std::ranges::any_of(rivals->second, [&](std::size_t rival) {
             return labels_[rival].times[0].is_within(label.times[0]) &&
                    labels_[rival].times[1].is_within(label.times[1]);
           });
  }

  void offer(const Label& label) {
    Key key;
    for (std::size_t timing = 0; timing < timings_.size(); ++timing) {
      const Times least =
          label.times[timing].then(rest_[timing][place(label.selection, label.last.to)]);
      if (least.latency == unlimited) return;
      const Ticks estimate = timings_[timing]->combine(least.latency, least.round);
      if (estimate > most_[timing]) return;
      if (timing == 0) key = {estimate, label.stages, least.latency, least.round};
    }
    if (is_beaten(label)) return;
    if (label.last.to == table_.goal()) most_[0] = std::get<0>(key);
    open_.emplace(key, labels_.size());
    labels_.push_back(label);
  }

  void extend(std::size_t index) {
    const Label before = labels_[index];
    const std::size_t from = before.last.to;
    for (std::size_t kind = 0; kind < table_.kinds(); ++kind) {
      const std::optional<std::size_t> next = selections_.with(before.selection, kind);
      if (!next) continue;
      for (const std::size_t to : table_.kind(kind).ends[from]) {
        Label label{before.times,      *next,
                    before.stages + 1, from == 0 ? kind : before.first_kind,
                    {kind, from, to},  index};
        for (std::size_t timing = 0; timing < timings_.size(); ++timing) {
          const auto of = [&](std::size_t one) -> const KindTimes& {
            return table_.kind(one).times[timing];
          };
          Times& times = label.times[timing] = before.times[timing].then(of(kind).stage(from, to));
          if (from == 0) continue;
          times.latency += std::max(of(before.last.kind).link(from), of(kind).link(from));
          if (to == table_.goal())
            times.latency += std::max(of(label.first_kind).return_link(), of(kind).return_link());
        }
        offer(label);
      }
    }
  }

  Route route_to(std::size_t index) const {
    Route route(labels_[index].stages);
    for (; index > 0; index = labels_[index].parent)
      route[labels_[index].stages - 1] = labels_[index].last;
    return route;
  }

  const KindTable& table_;
  const Timings& timings_;
  std::array<Ticks, 2> most_;
  Selections selections_;
  std::array<std::vector<Times>, 2> rest_;  // by timing, then by `place`
  std::vector<Label> labels_;
  std::priority_queue<std::pair<Key, std::size_t>, std::vector<std::pair<Key, std::size_t>>,
                      std::greater<>>
      open_;
  std::map<std::tuple<std::size_t, std::size_t, std::size_t>, std::vector<std::size_t>> closed_;
  bool has_given_up_ = false;
};

}  // namespace

Plan find_quickest_plan(const Problem& problem, const Timing& objective,
                        const std::optional<TimeLimit>& limit, double known_s,
                        double largest_exact) {
  // Each layer's time is rounded to a tick.
  const auto with_rounding = [](double seconds) { return ticks(seconds) * (1 + 1e-6); };
  Timings timings{&objective};
  if (limit) timings.push_back(&limit->timing);
  KindTable table(problem, timings);
  const Times least = table.least_times();
  if (least.latency == unlimited) return {};
  const Ticks bound = objective.combine(least.latency, least.round);
  if (bound > with_rounding(known_s)) return {};

  bool is_exact = table.keep_within(largest_exact);
  Plan plan;
  if (table.kinds() > 0) {
    BestFirst search(table, timings,
                     {with_rounding(known_s), limit ? ticks(limit->most_s) : unlimited});
    plan.stages = table.stages_of(search.run().value_or(Route{}));
    is_exact = is_exact && !search.has_given_up();
  }
  if (is_exact) return plan;
  // This search takes any number of hosts, so it finds a plan where only all of them have room.
  const Stages even = find_plan(problem).stages;
  if (!even.empty() && (!limit || limit->timing.seconds(even) <= limit->most_s) &&
      (plan.stages.empty() || objective.seconds(even) < objective.seconds(plan.stages))) {
    plan.stages = even;
  }
  plan.bound_s = bound / ticks_per_s;
  return plan;
}

}  // namespace shardprof
