// Within a family, this is a best-first search over routes from the first cut.
//
// A table gives, for each cut and each node of the family, the least latency and the shortest round
// that the rest of a route can have. With those, each partial route has an estimate that none of
// its completions can beat, so the first whole route to come up is the best. The table leaves out
// the stages that are too slow for the best route known, which makes the estimates close.

#include "orchestrator/plan/search/timing_search.hpp"

#include <queue>
#include <tuple>

#include "orchestrator/plan/search/routes.hpp"

namespace shardprof {
namespace {

using Family = TimingSearch::Family;

RouteTimes followed_by(const RouteTimes& first, const RouteTimes& next) {
  return {first.latency + next.latency, std::max(first.round, next.round)};
}

bool admits(const RouteQuestion& question, const Measured& times, double most) {
  const auto is_finite = [](const RouteTimes& one) { return one.latency + one.round < unlimited; };
  return std::ranges::all_of(times, is_finite) && question.objective(times) <= most &&
         question.is_allowed(times);
}

/// Returns how long each time can be in an admitted route, given that none is below `least`.
Measured longest_times(const RouteQuestion& question, const Measured& least, double most) {
  constexpr int halvings = 32;
  Measured longest;
  for (std::size_t measure = 0; measure < question.measures.size(); ++measure) {
    for (Ticks RouteTimes::* part : {&RouteTimes::latency, &RouteTimes::round}) {
      Measured tried = least;
      Ticks low = std::max(least[measure].*part, 0.5);
      Ticks& high = longest[measure].*part = 1e6 * ticks(limits::plan_seconds);
      for (int i = 0; i < halvings; ++i) {
        const Ticks middle = tried[measure].*part = std::sqrt(low * high);
        (admits(question, tried, most) ? low : high) = middle;
      }
    }
  }
  return longest;
}

/// Lists the stages that fit in memory, and that are quick enough to be part of an admitted route.
class MoveList {
 public:
  MoveList(const HostKinds& hosts, const RouteQuestion& question, double most)
      : hosts_(hosts), question_(question), measures_(question.measures.size()) {
    const Measured longest = longest_times(question, question.least, most);
    for (std::size_t kind = 0; kind < hosts.kinds(); ++kind) {
      std::size_t& widest = widest_.emplace_back();
      for (std::size_t from = 0; from < hosts.goal(); ++from) {
        const std::size_t first = firsts_.emplace_back(ends_.size());
        add_moves(kind, from, longest);
        if (ends_.size() > first) widest = std::max(widest, ends_.back() - from);
      }
    }
    firsts_.push_back(ends_.size());
  }

  /// Calls `visit` with the end and the times of each move from that cut whose rounds are within
  /// `longest`. The latencies leave the links out, as those depend on the neighbours too.
  template <typename Visit>
  void for_each(std::size_t kind, std::size_t from, const Measured& longest,
                const Visit& visit) const {
    const std::size_t list = kind * hosts_.goal() + from;
    for (std::size_t move = firsts_[list]; move < firsts_[list + 1]; ++move) {
      const RouteTimes* times = &times_[move * measures_];
      if (is_within(times, longest)) visit(ends_[move], times);
    }
  }

  /// Returns the most cuts that one move on that kind spans.
  std::size_t widest(std::size_t kind) const { return widest_[kind]; }
  Ticks link(std::size_t measure, std::size_t kind, std::size_t cut) const {
    const auto& [passes, counts_latency] = question_.measures[measure];
    return counts_latency ? (*passes[0].first)[kind].link(cut) : 0;
  }
  Ticks return_link(std::size_t measure, std::size_t kind) const {
    const auto& [passes, counts_latency] = question_.measures[measure];
    return counts_latency ? (*passes[0].first)[kind].return_link() : 0;
  }

  /// Raises `least` to what the hosts allow, or proves that no route is admitted. Each host is
  /// credited with the most work that any of its moves does, at the best rate of any, and the work
  /// may be divided at will.
  std::optional<Measured> least_times(double most, Measured least) const {
    const std::vector<double> work = work_up_to_cuts();
    const Measured longest = longest_times(question_, least, most);
    for (std::size_t measure = 0; measure < measures_; ++measure) {
      std::vector<std::pair<double, double>> offers;  // Each is a rate, and the work done at it.
      for (std::size_t kind = 0; kind < hosts_.kinds(); ++kind) {
        auto& [rate, amount] = offers.emplace_back(unlimited, 0);
        for (std::size_t from = 0; from < hosts_.goal(); ++from) {
          for_each(kind, from, longest, [&](std::size_t to, const RouteTimes* times) {
            const double done = work[to] - work[from];
            rate = std::min(rate, (times[measure].latency + link(measure, kind, from)) / done);
            amount = std::max(amount, done * static_cast<double>(hosts_.hosts(kind)));
          });
        }
      }
      std::ranges::sort(offers);
      constexpr double rounding = 1 - 1e-9;
      double left = work.back() * rounding;
      Ticks latency = 0;
      for (const auto& [rate, amount] : offers) {
        if (amount > 0) latency += rate * std::min(left, amount);
        left -= std::min(left, amount);
      }
      if (left > 0) return std::nullopt;
      least[measure].latency = std::max(least[measure].latency, latency);
    }
    return admits(question_, least, most) ? std::optional(least) : std::nullopt;
  }

  /// What one measure must take leaves less for the others, so with several this asks twice.
  std::optional<Measured> least_times(double most) const {
    const std::optional<Measured> least = least_times(most, question_.least);
    return least && measures_ > 1 ? least_times(most, *least) : least;
  }

 private:
  bool is_within(const RouteTimes* times, const Measured& longest) const {
    for (std::size_t measure = 0; measure < measures_; ++measure) {
      if (times[measure].round > longest[measure].round) return false;
    }
    return true;
  }

  void add_moves(std::size_t kind, std::size_t from, const Measured& longest) {
    const Ends& fitting = (*question_.fitting)[kind][from];
    for (std::size_t to = from + 1; to <= fitting.last(); ++to) {
      Measured own;
      bool is_quick = true;
      for (std::size_t measure = 0; measure < measures_; ++measure) {
        const auto& [passes, counts_latency] = question_.measures[measure];
        std::array<Ticks, 3> rounds{};
        for (const auto& [table, count] : passes) {
          const StageTimes& times = (*table)[kind];
          if (times.grows(from) && count * times.before_copy_out(from, to) > longest[measure].round)
            return;
          rounds[0] += count * times.compute(from, to);
          rounds[1] += count * times.link(from);
          rounds[2] += count * times.link(to);
        }
        own[measure] = {counts_latency ? (*passes[0].first)[kind].compute(from, to) : 0,
                        std::ranges::max(rounds)};
        is_quick = is_quick && own[measure].latency <= longest[measure].latency;
      }
      if (!is_quick || !fitting.has(to) || !is_within(own.data(), longest)) continue;
      ends_.push_back(to);
      times_.insert(times_.end(), own.begin(), own.begin() + static_cast<int>(measures_));
    }
  }

  /// Any measure of work gives a true bound. The mean time of the layers gives a close one.
  std::vector<double> work_up_to_cuts() const {
    std::vector<double> work{0};
    for (std::size_t from = 0; from < hosts_.goal(); ++from) {
      double part = 1;
      for (const StageTimes& times : *question_.measures[0].passes[0].first)
        part += times.last_end(from) > from ? times.before_copy_out(from, from + 1) : 0;
      work.push_back(work.back() + std::max(part, 1e-6 * work.back()));
    }
    return work;
  }

  const HostKinds& hosts_;
  const RouteQuestion& question_;
  std::size_t measures_;
  std::vector<std::size_t> firsts_;  // The first move of each kind and cut.
  std::vector<std::size_t> ends_;
  std::vector<RouteTimes> times_;  // Each move has one for each measure.
  std::vector<std::size_t> widest_;
};

class FamilySearch {
 public:
  FamilySearch(const HostKinds& hosts, const Family& family, const RouteQuestion& question,
               const MoveList& moves)
      : hosts_(hosts),
        family_(family),
        question_(question),
        moves_(moves),
        measures_(question.measures.size()) {}

  /// Looks under the least limit that the table admits first, and then under looser ones.
  /// A limit that `is_close` to the best is taken as it is.
  TimedRoute run(double known, const Measured& least, bool is_close) {
    constexpr double precision = 1.02;
    least_ = least;
    if (!fill_table(known)) return {};
    if (is_close) return search(known);
    double low = question_.objective(rest(0, 0));
    double most = known;
    double filled = known;
    while (low > 0 && most > low * precision) {
      const double middle = most == unlimited ? 2 * low : std::sqrt(low * most);
      const bool is_admitted = fill_table(middle);
      (is_admitted ? most : low) = middle;
      filled = is_admitted ? middle : 0;
    }
    for (double growth = precision;; growth *= growth) {
      if (most == filled || fill_table(most)) {
        if (TimedRoute found = search(most); !found.route.empty()) return found;
      }
      if (most == known || left_out_ < unlimited) return {};
      most = growth > 2 ? known : std::min(most * growth, known);
    }
  }

  double left_out() const { return left_out_; }

 private:
  static constexpr std::uint32_t nothing = std::numeric_limits<std::uint32_t>::max();

  /// A route from the first cut.
  struct Label {
    Measured times;
    std::uint32_t node = 0;
    std::uint32_t cut = 0;
    std::uint32_t stages = 0;
    std::uint32_t first_kind = 0;
    std::uint32_t last_kind = 0;
    std::uint32_t parent = nothing;
    std::uint32_t sibling = nothing;  // The label that reached the same node and cut before it.
    bool is_beaten = false;
  };
  /// The objective's estimate, the stages, the estimates of the latency and the round, and the
  /// label.
  using Key = std::tuple<double, std::uint32_t, Ticks, Ticks, std::uint32_t>;

  std::size_t place(std::size_t node, std::size_t cut) const {
    return node * hosts_.cut_count() + cut;
  }
  Measured rest(std::size_t node, std::size_t cut) const {
    Measured times;
    std::copy_n(&rest_[place(node, cut) * measures_], measures_, times.begin());
    return times;
  }

  /// Returns whether the table admits a route. What one measure must take leaves less for the
  /// others, so with several it is filled again.
  bool fill_table(double most) {
    Measured least = least_;
    for (std::size_t pass = 0; pass < std::min<std::size_t>(measures_, 2); ++pass) {
      longest_ = longest_times(question_, least, most);
      fill_rest();
      least = rest(0, 0);
      if (!admits(question_, least, most)) return false;
    }
    return true;
  }

  void fill_rest() {
    const std::size_t nodes = family_.edges.size();
    const std::size_t goal = hosts_.goal();
    // A route is at a node only between these cuts.
    std::vector<std::size_t> first(nodes, goal);
    std::vector<std::size_t> last(nodes);
    for (std::size_t node = 0; node < nodes; ++node) {
      for (const auto& [kind, next] : family_.edges[node])
        last[next] = std::max(last[next], last[node] + (kind ? moves_.widest(*kind) : 0));
    }
    rest_.assign(place(nodes, 0) * measures_, {unlimited, unlimited});
    for (std::size_t node = nodes; node-- > 0;) {
      std::fill_n(&rest_[place(node, goal) * measures_], measures_, RouteTimes{});
      for (const Family::Edge& edge : family_.edges[node]) {
        const std::size_t span = edge.kind ? moves_.widest(*edge.kind) : 0;
        for (std::size_t from = first[edge.next] - std::min(first[edge.next], span);
             from < goal && from <= last[node]; ++from) {
          if (improve(node, from, edge)) first[node] = std::min(first[node], from);
        }
      }
    }
  }

  /// Takes in the routes over that edge, and returns whether the place has any now.
  bool improve(std::size_t node, std::size_t from, const Family::Edge& edge) {
    RouteTimes* least = &rest_[place(node, from) * measures_];
    const auto take = [&](std::size_t measure, const RouteTimes& all) {
      least[measure] = {std::min(least[measure].latency, all.latency),
                        std::min(least[measure].round, all.round)};
    };
    const RouteTimes* later = &rest_[place(edge.next, 0) * measures_];
    std::array<Ticks, Measured().size()> links{};
    for (std::size_t measure = 0; measure < measures_; ++measure) {
      if (edge.kind) links[measure] = moves_.link(measure, *edge.kind, from);
      if (!edge.kind) take(measure, later[from * measures_ + measure]);
    }
    if (edge.kind) {
      moves_.for_each(*edge.kind, from, longest_, [&](std::size_t to, const RouteTimes* times) {
        for (std::size_t measure = 0; measure < measures_; ++measure) {
          const RouteTimes all = followed_by(times[measure], later[to * measures_ + measure]);
          take(measure, {links[measure] + all.latency, all.round});
        }
      });
    }
    return least[0].round < unlimited;
  }

  TimedRoute search(double most) {
    constexpr std::size_t most_labels = 500'000;
    constexpr std::size_t most_comparisons = 5'000'000;
    // An ordered family proves nothing, so it is better to end with a route than to be exact.
    constexpr int most_in_order = 12;
    most_ = most;
    labels_.clear();
    comparisons_ = 0;
    open_ = {};
    newest_.assign(place(family_.edges.size(), 0), nothing);
    std::vector<std::uint8_t> extended(newest_.size());
    TimedRoute best;
    offer({}, best);
    while (!open_.empty()) {
      const auto [estimate, stages, latency, round, index] = open_.top();
      open_.pop();
      const Label label = labels_[index];
      if (label.cut == hosts_.goal()) return {route_to(index), estimate};
      if (labels_.size() > most_labels || comparisons_ > most_comparisons) {
        left_out_ = estimate;
        break;
      }
      std::uint8_t& count = extended[place(label.node, label.cut)];
      if (label.is_beaten || (family_.is_ordered && count == most_in_order)) continue;
      ++count;
      extend(index, best);
    }
    return best;
  }

  /// Whether `one` is at least as good as `other`, however they go on from their place.
  bool beats(const Label& one, const Label& other) const {
    if (one.stages > other.stages) return false;
    for (std::size_t measure = 0; measure < measures_; ++measure) {
      const auto [latency, round] = one.times[measure];
      if (latency > other.times[measure].latency || round > other.times[measure].round)
        return false;
    }
    // The transfers that are still to come depend on the first host and the last.
    for (std::size_t measure = 0; measure < measures_; ++measure) {
      const auto link = [&](const Label& label) {
        return moves_.link(measure, label.last_kind, label.cut);
      };
      const auto back = [&](const Label& label) {
        return label.stages > 0 ? moves_.return_link(measure, label.first_kind) : 0;
      };
      const Ticks latency = one.times[measure].latency + std::max(link(one) - link(other), 0.0) +
                            std::max(back(one) - back(other), 0.0);
      if (latency > other.times[measure].latency) return false;
    }
    return true;
  }

  /// `best` gets the best whole route so far.
  void offer(Label label, TimedRoute& best) {
    Measured least = rest(label.node, label.cut);
    for (std::size_t measure = 0; measure < measures_; ++measure) {
      least[measure] = followed_by(label.times[measure], least[measure]);
      label.times[measure].round = least[measure].round;  // This makes more labels alike.
    }
    if (!admits(question_, least, most_)) return;
    const auto index = static_cast<std::uint32_t>(labels_.size());
    if (label.cut < hosts_.goal()) {
      std::uint32_t& newest = newest_[place(label.node, label.cut)];
      for (std::uint32_t* other = &newest; *other != nothing;) {
        Label& known = labels_[*other];
        if (!family_.is_ordered) ++comparisons_;
        if (beats(known, label)) return;
        known.is_beaten = beats(label, known);
        if (known.is_beaten) {
          *other = known.sibling;
        } else {
          other = &known.sibling;
        }
      }
      label.sibling = std::exchange(newest, index);
    }
    labels_.push_back(label);
    const double estimate = question_.objective(least);
    open_.emplace(estimate, label.stages, least[0].latency, least[0].round, index);
    if (label.cut == hosts_.goal()) best = {route_to(index), most_ = estimate};
  }

  void extend(std::uint32_t index, TimedRoute& best) {
    const Label before = labels_[index];
    for (const Family::Edge& edge : family_.edges[before.node]) {
      Label label = before;
      label.node = static_cast<std::uint32_t>(edge.next);
      label.parent = index;
      if (!edge.kind) {
        offer(label, best);
        continue;
      }
      label.last_kind = static_cast<std::uint32_t>(*edge.kind);
      if (label.stages++ == 0) label.first_kind = label.last_kind;
      moves_.for_each(*edge.kind, before.cut, longest_,
                      [&](std::size_t to, const RouteTimes* times) {
                        label.cut = static_cast<std::uint32_t>(to);
                        for (std::size_t measure = 0; measure < measures_; ++measure) {
                          label.times[measure] = followed_by(before.times[measure], times[measure]);
                          label.times[measure].latency += transfers(measure, before, label);
                        }
                        offer(label, best);
                      });
    }
  }

  /// Returns the time of the transfer into the label's last stage, and at the goal of the one back.
  Ticks transfers(std::size_t measure, const Label& before, const Label& label) const {
    if (before.stages == 0) return 0;
    const Ticks in = std::max(moves_.link(measure, before.last_kind, before.cut),
                              moves_.link(measure, label.last_kind, before.cut));
    if (label.cut < hosts_.goal()) return in;
    return in + std::max(moves_.return_link(measure, label.first_kind),
                         moves_.return_link(measure, label.last_kind));
  }

  Route route_to(std::uint32_t index) const {
    Route route(labels_[index].stages);
    for (const Label* label = &labels_[index]; label->stages > 0; label = &labels_[label->parent]) {
      const Label& before = labels_[label->parent];
      if (before.stages < label->stages)
        route[before.stages] = {label->last_kind, before.cut, label->cut};
    }
    return route;
  }

  const HostKinds& hosts_;
  const Family& family_;
  const RouteQuestion& question_;
  const MoveList& moves_;
  std::size_t measures_;
  Measured least_;
  Measured longest_;
  std::vector<RouteTimes> rest_;  // Each place has one for each measure.
  double most_ = unlimited;
  std::vector<Label> labels_;
  std::size_t comparisons_ = 0;
  std::vector<std::uint32_t> newest_;  // The newest label at each place.
  std::priority_queue<Key, std::vector<Key>, std::greater<>> open_;
  double left_out_ = unlimited;
};

/// Returns the kind of each host, the quickest or the slowest first. A host that cannot run the
/// first layer comes after all that can.
std::vector<std::size_t> in_order_of_speed(const Problem& problem, const HostKinds& hosts,
                                           bool is_slowest_first) {
  std::vector<std::tuple<bool, double, std::size_t>> types;
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    const std::vector<LayerCost>& layers = problem.types[type].capacity.layers;
    double seconds = 0;
    for (const LayerCost& layer : layers) seconds += layer.time_s;
    types.emplace_back(layers[0].overhead_bytes == unlimited, is_slowest_first ? -seconds : seconds,
                       type);
  }
  std::ranges::sort(types);
  std::vector<std::size_t> kinds;
  for (const auto& [cannot_start, seconds, type] : types) {
    const std::size_t count = std::min(problem.types[type].hosts.size(), hosts.most_stages());
    if (count > 0) kinds.insert(kinds.end(), count, hosts.kind_of(type));
  }
  return kinds;
}

/// A node is a place in the order and, where the stages are limited, how many there are.
Family ordered_family(std::vector<std::size_t> kinds, const HostKinds& hosts) {
  constexpr std::size_t most_places = 2'000'000;
  const bool counts = hosts.most_stages() < std::min(kinds.size(), hosts.goal());
  const std::size_t width = counts ? hosts.most_stages() + 1 : 1;
  kinds.resize(std::min(kinds.size(), 1 + most_places / width / hosts.cut_count()));
  Family family{.edges = decltype(Family::edges)((kinds.size() + 1) * width), .is_ordered = true};
  for (std::size_t host = 0; host < kinds.size(); ++host) {
    for (std::size_t stages = 0; stages < width && stages <= host; ++stages) {
      const std::size_t node = host * width + stages;
      family.edges[node].push_back({std::nullopt, node + width});
      if (!counts || stages < hosts.most_stages())
        family.edges[node].push_back({kinds[host], node + width + (counts ? 1 : 0)});
    }
  }
  return family;
}

/// A node is a selection among the first of those hosts, as many as a table that large allows.
Family selection_family(const std::vector<std::size_t>& kinds, const HostKinds& hosts,
                        double largest) {
  HostCounts taken{std::vector<std::size_t>(hosts.kinds())};
  Family family{.has_every_plan = true};
  for (const std::size_t kind : kinds) {
    if (taken.sizes[kind] == hosts.hosts(kind)) continue;
    ++taken.sizes[kind];
    family.has_every_plan = exact_search_size(taken, hosts.goal()) <= largest;
    if (family.has_every_plan) continue;
    --taken.sizes[kind];
    break;
  }
  const Selections selections(taken);
  family.edges.resize(selections.size());
  for (std::size_t selection = 0; selection < selections.size(); ++selection) {
    if (selections.hosts(selection) >= hosts.most_stages()) continue;
    for (std::size_t kind = 0; kind < hosts.kinds(); ++kind) {
      if (const auto next = selections.with(selection, kind))
        family.edges[selection].push_back({kind, *next});
    }
  }
  return family;
}

}  // namespace

double Timing::seconds(const Stages& stages, Period period) const {
  std::optional<double> latency_s;
  std::vector<double> busy_s;
  for (const auto& [problem, count] : passes) {
    const PipelineCost cost = cost_of(*problem, stages, period);
    if (!latency_s) latency_s = cost.latency_s;
    busy_s.resize(cost.busy_s.size());
    for (std::size_t i = 0; i < busy_s.size(); ++i) busy_s[i] += count * cost.busy_s[i];
  }
  return combine(latency_s.value(), busy_s.empty() ? 0 : std::ranges::max(busy_s));
}

Timing latency_of(const Problem& problem) {
  return {{{&problem, 1}}, [](double latency, double /*round*/) { return latency; }};
}

Timing bottleneck_of(const Problem& problem) {
  return {{{&problem, 1}}, [](double /*latency*/, double round) { return round; }};
}

TimingSearch::TimingSearch(const Problem& problem, const HostKinds& hosts, double largest_exact)
    : hosts_(hosts) {
  // With this few selections, a first round would take longer than it saves.
  constexpr std::size_t few_nodes = 128;
  check_plan_size(hosts.goal(), hosts.kinds(), 2 * hosts.kinds());
  const std::vector<std::size_t> quickest_first = in_order_of_speed(problem, hosts, false);
  Family selections = selection_family(quickest_first, hosts, largest_exact);
  if (!selections.has_every_plan || selections.edges.size() > few_nodes) {
    rounds_.push_back({ordered_family(quickest_first, hosts),
                       ordered_family(in_order_of_speed(problem, hosts, true), hosts)});
  }
  rounds_.push_back({std::move(selections)});
}

TimedRoute TimingSearch::find(std::size_t round, const RouteQuestion& question, double known) {
  const MoveList moves(hosts_, question, known);
  TimedRoute best;
  const std::optional<Measured> least = moves.least_times(known);
  if (!least) return best;
  for (const Family& family : rounds_[round]) {
    FamilySearch search(hosts_, family, question, moves);
    TimedRoute found =
        search.run(std::min(known, best.objective), *least, round > 0 && known < unlimited);
    if (family.has_every_plan) left_out_ = std::min(left_out_, search.left_out());
    if (std::pair(found.objective, found.route.size()) <
        std::pair(best.objective, best.route.size()))
      best = std::move(found);
  }
  return best;
}

TimedRoute TimingSearch::find(const RouteQuestion& question, double known) {
  TimedRoute best;
  for (std::size_t round = 0; round < rounds(); ++round) {
    TimedRoute found = find(round, question, std::min(known, best.objective));
    if (!found.route.empty()) best = std::move(found);
  }
  return best;
}

double TimingSearch::lower_bound(const RouteQuestion& question, double known) const {
  constexpr double precision = 1.002;
  const MoveList moves(hosts_, question, known);
  if (!moves.least_times(known)) return known;
  double low = 1e-9;
  for (double high = std::min(known, ticks(limits::plan_seconds)); high > low * precision;) {
    const double middle = std::sqrt(low * high);
    (moves.least_times(middle) ? high : low) = middle;
  }
  return std::floor(low);
}

Ticks TimingSearch::least_latency(const PassTable& table) const {
  std::vector<Ticks> rest(hosts_.cut_count(), unlimited);
  rest.back() = 0;
  for (std::size_t from = hosts_.goal(); from-- > 0;) {
    for (const StageTimes& times : table) {
      for (std::size_t to = from + 1; to <= times.last_end(from); ++to)
        rest[from] = std::min(rest[from], times.compute(from, to) + rest[to]);
    }
  }
  return rest.front();
}

Plan find_quickest_plan(const Problem& problem, const Timing& objective,
                        const std::optional<TimeLimit>& limit, double known_s,
                        double largest_exact) {
  std::vector<const Timing*> timings{&objective};
  if (limit) timings.push_back(&limit->timing);
  std::vector<const Problem*> problems{&problem};
  for (const Timing* timing : timings) {
    for (const auto& [pass, count] : timing->passes) problems.push_back(pass);
  }
  const HostKinds hosts(problems);
  TimingSearch search(problem, hosts, largest_exact);
  const FitTable fitting = fit_table(problem, hosts);
  RouteQuestion question{&fitting, {}, [&](const Measured& times) {
                           return objective.combine(times[0].latency, times[0].round);
                         }};
  std::map<const Problem*, PassTable> tables;
  for (const Timing* timing : timings) {
    Measure& measure = question.measures.emplace_back();
    for (const auto& [pass, count] : timing->passes)
      measure.passes.emplace_back(&(tables[pass] = pass_table(*pass, hosts)), count);
  }
  if (limit) {
    question.is_allowed = [&](const Measured& times) {
      return limit->timing.combine(times[1].latency, times[1].round) <= ticks(limit->most_s);
    };
  }
  const TimedRoute found = search.find(question, ticks_at_most(known_s));
  Plan plan{hosts.stages_of(found.route)};
  const double most = std::min(found.objective, ticks_at_most(known_s));
  const double bound =
      search.covers_all_hosts() ? search.take_left_out() : search.lower_bound(question, most);
  if (search.covers_all_hosts() && bound == unlimited) return plan;
  plan.bound_s = std::min(bound, most) / ticks_per_s;
  if (!plan.stages.empty()) return plan;
  // That search takes the hosts in any order, so it finds a plan where only an odd one has room.
  const Stages any = find_plan(problem).stages;
  if (!any.empty() && (!limit || limit->timing.seconds(any) <= limit->most_s)) plan.stages = any;
  return plan;
}

}  // namespace shardprof
