#include "orchestrator/plan/search/step_search.hpp"

#include <fmt/format.h>
#include <numeric>

#include "common/error.hpp"
#include "orchestrator/plan/search/timing_search.hpp"

namespace shardprof {
namespace {

/// A range of layers on a kind of host.
struct Candidate {
  StageWork work;
  double recomputed_backward_s = 0;
  // How many microbatches it has room to hold:
  int most_held = 0;
  int most_held_recomputing = 0;

  std::optional<StageWork> holding(int held) const {
    if (held <= most_held) return work;
    if (held > most_held_recomputing) return std::nullopt;
    StageWork slower = work;
    slower.backward_s = recomputed_backward_s;
    return slower;
  }
};

struct KindStages {
  std::size_t kind = 0;  // Its number in `HostKinds`.
  const Capacity* capacity = nullptr;
  /// By the cut that it starts at, and then by how many more parts than one it has. Its links are
  /// this host's ends of them.
  std::vector<std::vector<Candidate>> stages;
  /// Of a first stage that ends at each cut: the least that it spends on tied weights.
  std::vector<double> exchange_s;
  double total_s = 0;
};

/// The bounds count hosts by pool, as if each could be of the best kind in it. That keeps their
/// table small, and is exact where every kind has a pool of its own.
struct Pools {
  std::vector<std::size_t> of_kind;
  std::vector<std::size_t> sizes;
};

/// Lower bounds for the stages from a cut on.
struct Rest {
  double round_s = unlimited;  // one microbatch's way there and back
  double span_s = unlimited;   // from their first pass's start to their last one's end
};

int most_training_stages(const Problem& problem) {
  const int hosts = std::min(problem.usable_hosts(), static_cast<int>(problem.cuts().size()) - 1);
  const Step& step = problem.step.value();
  return step.schedule == Schedule::gpipe ? hosts : std::min(hosts, step.microbatches);
}

class StepSearcher {
 public:
  /// The bounds come from `problem`, in which no stage may take longer than it does in `real`. It
  /// looks only for plans that take less than `to_beat_s`.
  StepSearcher(const Problem& problem, const Problem& real, const StepSearch& options,
               double to_beat_s = unlimited)
      : problem_(problem),
        real_(real),
        step_(problem.step.value()),
        cuts_(problem.cuts()),
        parts_(cuts_.size() - 1),
        least_hosts_(options.least_hosts),
        most_stages_(most_training_stages(problem)),
        effort_(options.effort),
        hosts_({&real}),
        simulator_(step_.simulator()),
        kinds_(list_kinds()),
        pools_(pool_kinds()),
        selections_(HostCounts{pools_.sizes}),
        best_s_(to_beat_s) {}

  Plan run() {
    const std::vector<Start> starts = fill_bounds();
    for (const KindStages& kind : kinds_) sizes_.sizes.push_back(hosts_.hosts(kind.kind));
    // Good plans first, so that the bounds have something to beat.
    const double reserve = effort_ / 2;
    for (const Start& start : starts) {
      if (effort_ <= reserve && !best_.empty()) break;
      if (can_win(start.bound_s, start.stages)) branch(start.selection, {}, /*dives=*/true);
    }
    for (const Start& start : starts) {
      if (!can_win(start.bound_s, start.stages)) continue;
      if (effort_ > 0) {
        branch(start.selection, {}, /*dives=*/false);
      } else {
        left_out_s_ = std::min(left_out_s_, start.bound_s);
      }
    }
    if (left_out_s_ < unlimited && !real_.is_one_machine && !best_.empty()) {
      effort_ = reserve / 2;
      improve_by_formula();
    }
    Plan plan{stages_of(best_)};
    if (left_out_s_ < unlimited) plan.bound_s = std::min(left_out_s_, best_s_);
    return plan;
  }

 private:
  struct Start {
    double bound_s = 0;
    std::size_t stages = 0;
    std::size_t selection = 0;
  };

  /// What the stages that have been placed add to those after them.
  struct Prefix {
    double there_s = 0;  // of the first microbatch, without the last link
    double round_s = 0;  // and of the last gradient on its way back too
    double first_tail_s = 0;
    StageWork last;
    double bound_s = 0;
  };

  int held_by(std::size_t stages_left) const {
    return microbatches_held(step_.schedule, step_.microbatches, static_cast<int>(stages_left));
  }

  Candidate candidate_of(const StageModel& model, const Capacity& capacity, int last) const {
    const auto most_held = [&](bool recomputes) {
      const auto fits = [&](int held) {
        return model.training_bytes(held, recomputes) < capacity.memory_bytes;
      };
      const int most = held_by(most_stages_);
      return fits(most) ? most : largest_where(1, most, fits);
    };
    Candidate one{model.work(false), model.work(true).backward_s,
                  step_.recompute == Recompute::always ? 0 : most_held(false),
                  step_.recompute == Recompute::never ? 0 : most_held(true)};
    if (last < problem_.layers()) {
      one.work.transfer_s = capacity.transfer_s(problem_.cut_bytes[last]);
      one.work.gradient_transfer_s = capacity.transfer_s(problem_.gradient_bytes[last]);
    }
    return one;
  }

  void fill_stages(KindStages& kind) const {
    const Capacity& capacity = *kind.capacity;
    for (const LayerCost& layer : capacity.layers) kind.total_s += layer.time_s;
    kind.exchange_s.resize(cuts_.size());
    for (std::size_t from = 0; from < parts_; ++from) {
      std::vector<Candidate>& stages = kind.stages.emplace_back();
      StageModel model(problem_, capacity, {cuts_[from] + 1, cuts_[from + 1]});
      for (std::size_t to = from + 1; to <= parts_; ++to) {
        model.extend_to(cuts_[to]);
        if (static_cast<double>(model.weights_bytes()) >= capacity.memory_bytes) break;
        stages.push_back(candidate_of(model, capacity, cuts_[to]));
        if (from == 0 && model.tied_bytes() > 0)
          kind.exchange_s[to] = least_exchange_s(capacity, to);
      }
    }
  }

  double least_exchange_s(const Capacity& capacity, std::size_t end) const {
    double seconds = 0;
    for (const auto& [layers, bytes, names] : problem_.tied) {
      if (layers.front() <= cuts_[end] && layers.back() > cuts_[end])
        seconds += capacity.exchange_s(bytes);
    }
    return seconds;
  }

  /// The quickest first.
  std::vector<KindStages> list_kinds() const {
    std::vector<KindStages> kinds;
    kinds.reserve(hosts_.kinds());
    for (std::size_t kind = 0; kind < hosts_.kinds(); ++kind)
      kinds.push_back({kind, &problem_.types[hosts_.type_of(kind)].capacity});
    const std::uint64_t count = kinds.size() * parts_ * (parts_ + 1) / 2;
    if (count > limits::plan_training_stages || count * most_stages_ > limits::plan_moves) {
      throw Error(fmt::format(
          "{} places to cut are too many to plan training for on these hosts; profile fewer "
          "layers, such as whole blocks",
          parts_ - 1));
    }
    for (KindStages& kind : kinds) fill_stages(kind);
    std::ranges::stable_sort(kinds, {}, &KindStages::total_s);
    return kinds;
  }

  Pools pool_kinds() const {
    constexpr double most_weighings = 3e7;
    constexpr double most_rests = 4e6;
    double candidates = 0;
    for (const KindStages& kind : kinds_) {
      for (const auto& from : kind.stages) candidates += static_cast<double>(from.size());
    }
    for (std::size_t count = kinds_.size();; --count) {
      Pools pools{.sizes = std::vector<std::size_t>(count)};
      for (const KindStages& kind : kinds_) {
        const std::size_t pool =
            pools.of_kind.emplace_back(pools.of_kind.size() * count / kinds_.size());
        pools.sizes[pool] = std::min(pools.sizes[pool] + hosts_.hosts(kind.kind), most_stages_);
      }
      double selections = 1;
      for (const std::size_t size : pools.sizes) selections *= static_cast<double>(size + 1);
      if (count <= 1 || (selections * candidates <= most_weighings &&
                         selections * static_cast<double>(cuts_.size()) <= most_rests))
        return pools;
    }
  }

  Rest& rest(std::size_t selection, std::size_t cut) {
    return rests_[selection * cuts_.size() + cut];
  }

  /// With a stage put before `later`.
  Rest with_stage(const StageWork& own, int held, const Rest& later) const {
    const auto& [forward_s, backward_s, reduce_s, optimizer_s, there_s, back_s] = own;
    const int count = step_.microbatches;
    const double own_s = forward_s + backward_s;
    const double away_s = there_s + back_s + later.round_s;
    // It waits for its first gradient and for its last, as far as it has no other work meanwhile.
    const double first_wait_s = std::max(away_s - (held - 1) * forward_s, 0.0);
    const double last_wait_s = std::max(away_s - (held - 1) * backward_s, 0.0);
    const double wait_s = step_.schedule == Schedule::gpipe ? away_s
                          : count > held                    ? first_wait_s + last_wait_s
                                                            : std::max(first_wait_s, last_wait_s);
    // A microbatch starts only when an earlier one has come back.
    const int rounds = (count + held - 1) / held;
    return {own_s + away_s, std::max({count * own_s + wait_s, rounds * (own_s + away_s),
                                      own_s + away_s + (count - 1) * std::max(there_s, back_s),
                                      own_s + there_s + back_s + later.span_s})};
  }

  double tail_s(const StageWork& own, std::size_t kind, std::size_t from, std::size_t to) const {
    return own.reduce_s + own.optimizer_s + (from == 0 ? kinds_[kind].exchange_s[to] : 0);
  }

  /// Calls `visit` with each stage that starts at `from` and leaves the other hosts a way to end.
  template <typename Visit>
  void for_each_stage(std::size_t selection, std::size_t from, const Visit& visit) {
    const int held = held_by(selections_.hosts(selection));
    for (std::size_t kind = 0; kind < kinds_.size(); ++kind) {
      const std::optional<std::size_t> others =
          selections_.without(selection, pools_.of_kind[kind]);
      if (!others) continue;
      std::size_t to = from;
      for (const Candidate& candidate : kinds_[kind].stages[from]) {
        const Rest& later = rest(*others, ++to);
        if (later.span_s == unlimited) continue;
        if (const std::optional<StageWork> own = candidate.holding(held))
          visit(Placed{kind, to}, *own, with_stage(*own, held, later));
      }
    }
  }

  /// Returns the choices of hosts that may have a plan, the most promising first.
  std::vector<Start> fill_bounds() {
    rests_.resize(selections_.size() * cuts_.size());
    rest(0, parts_) = {0, 0};
    std::vector<Start> starts;
    for (std::size_t selection = 1; selection < selections_.size(); ++selection) {
      Start start{unlimited, selections_.hosts(selection), selection};
      if (start.stages > most_stages_) continue;
      for (std::size_t from = 0; from + start.stages <= parts_; ++from) {
        Rest& least = rest(selection, from);
        for_each_stage(selection, from, [&](Placed next, const StageWork& own, const Rest& all) {
          least = {std::min(least.round_s, all.round_s), std::min(least.span_s, all.span_s)};
          if (from == 0)
            start.bound_s =
                std::min(start.bound_s, all.span_s + tail_s(own, next.kind, 0, next.end));
        });
      }
      if (start.bound_s < unlimited && std::cmp_greater_equal(start.stages, least_hosts_))
        starts.push_back(start);
    }
    std::ranges::stable_sort(starts, {}, &Start::bound_s);
    return starts;
  }

  bool can_win(double seconds, std::size_t stages) const {
    return seconds < best_s_ * (stages < best_.size() ? 1 + step_rounding : 1 - step_rounding);
  }

  std::vector<std::pair<Placed, Prefix>> next_stages(std::size_t selection, const Prefix& before) {
    const std::size_t from = placing_.empty() ? 0 : placing_.back().end;
    std::vector<std::size_t> taken(kinds_.size());
    for (const Placed& placed : placing_) ++taken[placed.kind];
    std::vector<std::pair<Placed, Prefix>> found;
    for_each_stage(selection, from, [&](Placed next, const StageWork& own, const Rest& all) {
      --effort_;
      if (taken[next.kind] == hosts_.hosts(kinds_[next.kind].kind)) return;
      const Capacity& capacity = *kinds_[next.kind].capacity;
      const auto link_s = [&](double other_end_s, const std::vector<double>& by_cut) {
        return from == 0 ? 0 : std::max(other_end_s, capacity.transfer_s(by_cut[cuts_[from]]));
      };
      const double in_s = link_s(before.last.transfer_s, problem_.cut_bytes);
      const double both_s = in_s + link_s(before.last.gradient_transfer_s, problem_.gradient_bytes);
      const double own_tail_s = tail_s(own, next.kind, from, next.end);
      Prefix on{before.there_s + in_s + own.forward_s,
                before.round_s + both_s + own.forward_s + own.backward_s,
                from == 0 ? own_tail_s : before.first_tail_s, own};
      on.bound_s = std::max({before.bound_s, before.there_s + in_s + all.span_s + own_tail_s,
                             before.round_s + both_s + all.span_s + on.first_tail_s});
      if (can_win(on.bound_s, placing_.size() + selections_.hosts(selection)))
        found.emplace_back(next, on);
    });
    std::ranges::stable_sort(found, {}, [](const auto& one) { return one.second.bound_s; });
    return found;
  }

  /// A dive takes only the most promising stage each time, and improves what that leads to.
  void branch(std::size_t selection, const Prefix& before, bool dives) {
    if (selection == 0) {
      if (dives) {
        improve(placing_, placing_.size(), sizes_, effort_,
                std::bind_front(&StepSearcher::weigh, this));
      } else {
        weigh(placing_);
      }
      return;
    }
    for (const auto& [next, on] : next_stages(selection, before)) {
      if (!can_win(on.bound_s, placing_.size() + selections_.hosts(selection))) return;
      if (!dives && effort_ <= 0) {
        left_out_s_ = std::min(left_out_s_, on.bound_s);
        return;
      }
      placing_.push_back(next);
      branch(selections_.without(selection, pools_.of_kind[next.kind]).value(), on, dives);
      placing_.pop_back();
      if (dives) return;
    }
  }

  /// A step takes about one microbatch's way there and back, and the slowest stage's time for each
  /// other one. The best plan by that never gets worse with more resources, so it is a steady
  /// start.
  void improve_by_formula() {
    constexpr double largest_exact = 1e7;
    FitTable fitting(hosts_.kinds());
    for (const KindStages& kind : kinds_) {
      for (std::size_t from = 0; from < parts_; ++from) {
        const int held = held_by(1 + (best_.size() - 1) * (parts_ - from) / parts_);
        Ends& ends = fitting[kind.kind].emplace_back(from);
        for (const Candidate& stage : kind.stages[from]) ends.add(stage.holding(held).has_value());
      }
    }
    const PassTable times = pass_table(problem_, hosts_);
    const RouteQuestion question{&fitting, {Measure{{{&times, 1}}}}, [&](const Measured& all) {
                                   return all[0].latency + (step_.microbatches - 1) * all[0].round;
                                 }};
    Placing start;
    for (const Move& move :
         TimingSearch(problem_, hosts_, largest_exact).find(question, unlimited).route) {
      const auto kind = std::ranges::find(kinds_, move.kind, &KindStages::kind);
      start.push_back({static_cast<std::size_t>(kind - kinds_.begin()), move.to});
    }
    if (std::cmp_less(start.size(), std::max(least_hosts_, 1)) || start.size() > most_stages_)
      return;
    improve(start, start.size(), sizes_, effort_, std::bind_front(&StepSearcher::weigh, this));
  }

  Stages stages_of(const Placing& placing) const {
    Route route;
    for (const auto& [kind, end] : placing)
      route.push_back({kinds_[kind].kind, route.empty() ? 0 : route.back().to, end});
    return hosts_.stages_of(route);
  }

  /// Simulates it, and keeps it if it is the best so far. Infinite if it does not fit.
  double weigh(const Placing& placing) {
    constexpr int setting_up = 8;  // in passes, for each stage
    std::vector<StageWork> work;
    std::size_t from = 0;
    for (const auto& [kind, end] : placing) {
      if (end <= from || end - from > kinds_[kind].stages[from].size()) return unlimited;
      const std::optional<StageWork> own =
          kinds_[kind].stages[from][end - from - 1].holding(held_by(placing.size() - work.size()));
      if (!own) return unlimited;
      work.push_back(*own);
      from = end;
    }
    effort_ -= static_cast<double>(placing.size()) * 2 * (step_.microbatches + setting_up);
    // On one machine each stage's time depends on all the others, so the layers are added up anew.
    if (real_.is_one_machine) effort_ -= 2 * real_.layers();
    const double step_s = real_.is_one_machine
                              ? cost_of(real_, stages_of(placing)).step_s.value()
                              : simulate_step(problem_, stages_of(placing), work, simulator_).end_s;
    if (can_win(step_s, placing.size())) std::tie(best_, best_s_) = std::tie(placing, step_s);
    return step_s;
  }

  const Problem& problem_;
  const Problem& real_;
  const Step& step_;
  std::vector<int> cuts_;
  std::size_t parts_;
  int least_hosts_;
  std::size_t most_stages_;
  double effort_;
  HostKinds hosts_;
  StepSimulator simulator_;
  std::vector<KindStages> kinds_;
  HostCounts sizes_;  // They are in the order of `kinds_`.
  Pools pools_;
  Selections selections_;
  std::vector<Rest> rests_;  // by the hosts that the stages take, and then by cut
  Placing placing_;
  Placing best_;
  double best_s_;
  double left_out_s_ = unlimited;  // the least bound of what there was no effort left for
};

// On one machine, a stage is slowed by how many stages are busy while it works. That is at most
// their number, and at least the time of them all over that of the slowest; see `models_of`.

/// How many stages are busy at least, in any plan of so many that takes less than `to_beat_s`. No
/// stage of such a plan takes longer for all its microbatches, which limits the slowest.
double least_busy(const Problem& real, const Problem& relaxed, int stages, double to_beat_s) {
  double slowest_s = 0;
  const double total_s = least_total_s(
      relaxed, real, stages, [&](const StageModel& quickest, const StageModel& among_all) {
        if (real.step->microbatches * quickest.layers_s() >= to_beat_s) return unlimited;
        slowest_s = std::max(slowest_s, among_all.compute_s());
        return among_all.compute_s();
      });
  return slowest_s > 0 ? std::clamp<double>(total_s / slowest_s, 1, stages) : 1;
}

/// Each number of stages has a search of its own, which does not depend on how many more are
/// allowed. So allowing more never gives a longer step, even where the effort runs out.
Plan search_one_machine(const Problem& problem, const StepSearch& options) {
  constexpr int tightenings = 3;
  constexpr double share_of_effort = 0.25;
  Plan best;
  double best_s = unlimited;
  double bound_s = unlimited;
  for (int stages = options.least_hosts; stages <= most_training_stages(problem); ++stages) {
    Problem relaxed = least_slowed(problem, 1, stages);
    for (int i = 0; i < tightenings; ++i)
      relaxed = least_slowed(problem, least_busy(problem, relaxed, stages, best_s), stages);
    Plan own =
        StepSearcher(relaxed, problem, {stages, share_of_effort * options.effort}, best_s).run();
    bound_s = std::min(bound_s, own.bound_s.value_or(unlimited));
    if (own.stages.empty()) continue;
    best_s = cost_of(problem, own.stages).step_s.value();
    best.stages = std::move(own.stages);
  }
  if (bound_s < best_s) best.bound_s = bound_s;
  return best;
}

/// Tries moving a layer between the two stages, and swapping their hosts. A try may change
/// `placing`.
void try_between(const Placing& placing, std::size_t first, std::size_t last, std::size_t hosts,
                 const std::function<void(const Placing&)>& try_out) {
  for (const int shift : {-1, 1}) {
    Placing moved = placing;
    for (std::size_t i = first; i < last; ++i) moved[i].end += shift;
    if (moved[last - 1].end < moved.back().end) try_out(moved);
  }
  Placing swapped = placing;
  std::swap(swapped[first].kind, swapped[last].kind);
  if (last < hosts && placing[first].kind != placing[last].kind) try_out(swapped);
}

}  // namespace

void improve(Placing placing, std::size_t hosts, const HostCounts& sizes, const double& effort,
             const std::function<double(const Placing&)>& weigh) {
  double step_s = weigh(placing);
  bool has_gained = true;
  const auto try_out = [&](const Placing& other) {
    const double other_s = effort > 0 ? weigh(other) : unlimited;
    if (other_s >= step_s * (1 - step_rounding)) return;
    std::tie(placing, step_s, has_gained) = std::tuple(other, other_s, true);
  };
  while (std::exchange(has_gained, false)) {
    for (std::size_t first = 0; first < placing.size() && effort > 0; ++first) {
      for (std::size_t last = first + 1; last < placing.size(); ++last)
        try_between(placing, first, last, hosts, try_out);
      for (std::size_t kind = 0; kind < sizes.sizes.size() && first < hosts; ++kind) {
        Placing replaced = placing;
        replaced[first].kind = kind;
        const auto taken = std::ranges::count(std::span(placing).first(hosts), kind, &Placed::kind);
        if (kind != placing[first].kind && std::cmp_less(taken, sizes.sizes[kind]))
          try_out(replaced);
      }
    }
  }
}

double least_total_s(const Problem& relaxed, const Problem& real, double busy,
                     const std::function<double(const StageModel&, const StageModel&)>& seconds) {
  const std::vector<int> cuts = real.cuts();
  std::vector<double> least_s(cuts.size(), unlimited);  // These are of the stages up to each cut.
  least_s[0] = 0;
  for (std::size_t from = 0; from + 1 < cuts.size(); ++from) {
    for (std::size_t type = 0; type < real.types.size(); ++type) {
      const LayerRange layers{cuts[from] + 1, cuts[from + 1]};
      StageModel quickest(relaxed, relaxed.types[type].capacity, layers);
      StageModel own(real, real.types[type].capacity, layers, {}, busy);
      for (std::size_t to = from + 1; to < cuts.size(); ++to) {
        quickest.extend_to(cuts[to]);
        own.extend_to(cuts[to]);
        least_s[to] = std::min(least_s[to], least_s[from] + seconds(quickest, own));
      }
    }
  }
  return least_s.back();
}

Problem least_slowed(Problem problem, double busy, int hosts) {
  problem.most_stages = hosts;
  for (HostType& type : problem.types) {
    for (LayerCost& layer : type.capacity.layers) {
      if (layer.sharing.empty()) continue;
      double least = std::min(along(layer.sharing, busy), along(layer.sharing, hosts));
      for (const auto& [at_once, factor] : layer.sharing) {
        if (at_once > busy && at_once < hosts) least = std::min(least, factor);
      }
      layer.sharing = {{1, least}};
    }
  }
  return problem;
}

Plan find_shortest_step(const Problem& problem, const StepSearch& options) {
  return problem.is_one_machine ? search_one_machine(problem, options)
                                : StepSearcher(problem, problem, options).run();
}

}  // namespace shardprof
