#include "orchestrator/plan/workloads/llama/search.hpp"

#include "orchestrator/plan/search/timing_search.hpp"

namespace shardprof::llama {
namespace {

/// Judges the placements that have one choice of settings.
class Judge {
 public:
  Judge(const Cluster& hosts, const Question& asked, const RunSettings& chosen)
      : cluster(hosts),
        question(asked),
        settings(chosen),
        memory(cluster, settings, question.generation) {
    for (const auto& [workload, span, weight] : question.passes)
      passes_.emplace_back(cluster, settings, question.server_threads, workload, span);
  }

  Memories memories_of(const Placement& placement) const {
    Memories memories = memory.estimate(placement);
    question.corrections.apply(cluster, placement, memories);
    return memories;
  }

  Judged operator()(const Placement& placement) const {
    Judged judged{placement, lacking_bytes(cluster, placement, memories_of(placement)), 0, 0};
    std::vector<double> times_s;
    for (const Pass& pass : passes_) {
      times_s.push_back(pass.through(placement).total_s);
      judged.seconds += question.passes[times_s.size() - 1].weight * times_s.back();
    }
    judged.excess = question.excess(times_s);
    return judged;
  }

  /// Returns what a part of each pass adds to the objective.
  template <typename Part, typename... Arguments>
  double weigh(Part part, const Arguments&... arguments) const {
    double seconds = 0;
    for (std::size_t i = 0; i < passes_.size(); ++i) {
      const double weight = question.passes[i].weight;
      if (weight > 0) seconds += weight * (passes_[i].*part)(arguments...);
    }
    return seconds;
  }

  const Cluster& cluster;
  const Question& question;
  RunSettings settings;
  MemoryModel memory;

 private:
  std::vector<Pass> passes_;
};

/// Deals the experts out among the hosts of some stages.
class ExpertDealer {
 public:
  ExpertDealer(const Judge& judge, const Stages& stages)
      : judge_(judge),
        cluster_(judge.cluster),
        company_(cluster_, stages, judge.settings),
        own_(hosts_of_layers(stages)),
        placement_{stages, std::vector<std::size_t>(cluster_.experts.size()), judge.settings},
        room_bytes_(cluster_.hosts.size()) {
    const Memories memories = judge.memories_of(placement_);
    for (const Stage& stage : stages) {
      const Host& host = cluster_.hosts[stage.type];
      room_bytes_[stage.type] =
          host.memory_bytes - host.runtime_bytes - memories[stage.type].bytes();
    }
    for (const ExpertTensor& tensor : cluster_.experts) room_bytes_[0] += tensor.bytes;
  }

  Placement deal() {
    std::vector<bool> is_dealt(cluster_.layers.size());
    for (const auto& [per_byte_s, order, host] : offers()) {
      const Layer& layer = cluster_.layers[-order];
      if (is_dealt[-order] || room_bytes_[host] <= layer.expert_bytes) continue;
      is_dealt[-order] = true;
      for (std::size_t i = layer.first_tensor; i < layer.end_tensor; ++i) give(i, host);
    }
    for (std::size_t i = 0; i < cluster_.experts.size(); ++i) {
      const int layer = cluster_.experts[i].layer;
      if (is_dealt[layer]) continue;
      give(i, std::ranges::max(placement_.stages, {}, [&](const Stage& stage) {
                return std::pair(can_hold(stage.type, layer), room_bytes_[stage.type]);
              }).type);
    }
    for (const Stage& stage : placement_.stages) fill_up(stage.type);
    return placement_;
  }

 private:
  /// It has what each byte takes there beyond what it would on the CPU, the layer's index with its
  /// sign turned, and the host. Of equal blocks the devices thus take the last, and leave the first
  /// to --n-cpu-moe.
  using Offer = std::tuple<double, int, std::size_t>;

  bool can_hold(std::size_t host, int layer) const {
    return cluster_.hosts[host].is_measured[layer];
  }
  double products_s(std::size_t host, int layer) const {
    return judge_.weigh(&Pass::experts_s, host, layer, company_);
  }
  double detour_s(std::size_t host, int layer) const {
    return judge_.weigh(&Pass::detour_s, own_[layer], host, layer, company_);
  }

  std::vector<Offer> offers() const {
    std::vector<Offer> all;
    for (int layer = 0; layer < cluster_.head(); ++layer) {
      const double bytes = cluster_.layers[layer].expert_bytes;
      if (bytes == 0) continue;
      const double on_cpu_s = can_hold(0, layer) ? products_s(0, layer) + detour_s(0, layer) : 0;
      for (const Stage& stage : placement_.stages) {
        if (!can_hold(stage.type, layer)) continue;
        const double seconds = products_s(stage.type, layer) + detour_s(stage.type, layer);
        all.emplace_back((seconds - on_cpu_s) / bytes, -layer, stage.type);
      }
    }
    std::ranges::sort(all);
    return all;
  }

  void give(std::size_t tensor, std::size_t host) {
    placement_.experts[tensor] = host;
    room_bytes_[host] -= cluster_.experts[tensor].bytes;
  }

  /// Gives the host the first or the last tensors of one more block, which takes only one detour.
  void fill_up(std::size_t host) {
    std::tuple<double, std::size_t, std::size_t>
        best{};  // It has the gain, and the tensors' range.
    for (int index = 0; index < cluster_.head(); ++index) {
      const Layer& layer = cluster_.layers[index];
      if (layer.expert_bytes == 0 || !can_hold(host, index)) continue;
      const auto holders = std::span(placement_.experts)
                               .subspan(layer.first_tensor, layer.end_tensor - layer.first_tensor);
      if (holders[0] == host || std::ranges::count(holders, holders[0]) < std::ssize(holders))
        continue;
      const double gain_s = products_s(holders[0], index) - products_s(host, index);
      for (std::size_t middle = layer.first_tensor + 1; middle < layer.end_tensor; ++middle) {
        for (const auto& [first, end] :
             {std::pair{layer.first_tensor, middle}, std::pair{middle, layer.end_tensor}}) {
          double bytes = 0;
          for (std::size_t i = first; i < end; ++i) bytes += cluster_.experts[i].bytes;
          const double net_s = gain_s * bytes / layer.expert_bytes - detour_s(host, index);
          if (bytes < room_bytes_[host] && net_s > 0) best = std::max(best, {net_s, first, end});
        }
      }
    }
    for (std::size_t i = std::get<1>(best); i < std::get<2>(best); ++i) {
      room_bytes_[placement_.experts[i]] += cluster_.experts[i].bytes;
      give(i, host);
    }
  }

  const Judge& judge_;
  const Cluster& cluster_;
  Company company_;
  std::vector<std::size_t> own_;
  Placement placement_;
  std::vector<double> room_bytes_;
};

/// Has the planner's search find the best stages for a simpler cost than the simulator's.
class Proposer {
 public:
  enum class Spill { never, as_needed, as_little_as_can_be };

  Proposer(const Judge& judge, const HostKinds& kinds)
      : judge_(judge),
        cluster_(judge.cluster),
        kinds_(kinds),
        company_(cluster_, all_hosts(), judge.settings) {}

  /// They are empty if none fit.
  Stages propose(Spill spill) const {
    // The search is repeated for every setting, and its result is only a start.
    constexpr double largest_exact = 1e7;
    PassTable times;
    FitTable fitting;
    for (std::size_t kind = 0; kind < kinds_.kinds(); ++kind)
      add_kind(kinds_.type_of(kind), spill, times, fitting);
    const RouteQuestion question{
        &fitting, {Measure{{{&times, 1}}}}, [](const Measured& all) { return all[0].latency; }};
    return kinds_.stages_of(
        TimingSearch(cluster_.problem, kinds_, largest_exact).find(question, unlimited).route);
  }

 private:
  Stages all_hosts() const {
    Stages stages;
    while (stages.size() < cluster_.hosts.size()) stages.push_back({stages.size()});
    return stages;
  }

  /// What a layer adds to a stage.
  struct Share {
    double dense_bytes = 0;
    double expert_bytes = 0;
    double whole_s = 0;
    double spilled_s = 0;  // It takes so much longer with its experts on the CPU.
  };

  Share share_of(std::size_t host, int layer) const {
    const Layer& sizes = cluster_.layers[layer];
    Share share{sizes.dense_bytes + judge_.memory.cache_bytes(layer), sizes.expert_bytes,
                judge_.weigh(&Pass::dense_s, host, layer, company_)};
    if (host == 0 && layer == cluster_.head()) share.dense_bytes -= cluster_.tied_bytes;
    if (sizes.expert_bytes == 0) return share;
    const std::size_t cpu = 0;
    const double own_s = judge_.weigh(&Pass::experts_s, host, layer, company_);
    share.whole_s += own_s;
    share.spilled_s =
        std::max(judge_.weigh(&Pass::experts_s, cpu, layer, company_) +
                     judge_.weigh(&Pass::detour_s, host, cpu, layer, company_) - own_s,
                 0.0);
    return share;
  }

  void add_kind(std::size_t index, Spill spill, PassTable& times, FitTable& fitting) const {
    const Host& host = cluster_.hosts[index];
    const std::vector<int>& cuts = kinds_.cuts();
    const bool spills = spill != Spill::never && index > 0 && cluster_.hosts[0].is_measured[1];
    // This price makes a gigabyte on the CPU outweigh any difference in speed.
    const double cpu_price = spill == Spill::as_little_as_can_be ? 1e-6 : 0;
    std::vector<Share> shares;
    shares.reserve(cluster_.layers.size());
    for (int layer = 0; layer <= cluster_.head(); ++layer) shares.push_back(share_of(index, layer));
    std::vector<std::vector<Ticks>> stages(kinds_.goal());
    std::vector<Ends>& ends = fitting.emplace_back();
    for (std::size_t from = 0; from < kinds_.goal(); ++from) {
      Ends& own = ends.emplace_back(from);
      Share sum;
      double buffer_bytes = 0;
      bool is_measured = (index == 0) == (from == 0);
      for (std::size_t to = from + 1; to <= kinds_.goal(); ++to) {
        for (int layer = cuts[to - 1]; layer < cuts[to]; ++layer) {
          const Share& one = shares[layer];
          sum = {sum.dense_bytes + one.dense_bytes, sum.expert_bytes + one.expert_bytes,
                 sum.whole_s + one.whole_s, sum.spilled_s + one.spilled_s};
          buffer_bytes = std::max(buffer_bytes, judge_.memory.buffer_bytes(index, layer));
          is_measured = is_measured && host.is_measured[layer];
        }
        const double room = host.memory_bytes - host.runtime_bytes - buffer_bytes - sum.dense_bytes;
        if (!is_measured || room <= (spills ? 0 : sum.expert_bytes)) break;
        const double spilled_bytes = std::max(sum.expert_bytes - room, 0.0);
        const double cpu_bytes = index == 0 ? sum.dense_bytes + sum.expert_bytes : spilled_bytes;
        stages[from].push_back(
            ticks(sum.whole_s + cpu_price * cpu_bytes +
                  (spilled_bytes > 0 ? sum.spilled_s * spilled_bytes / sum.expert_bytes : 0)));
        own.add(true);
      }
    }
    std::vector<Ticks> exits(cuts.size(), ticks(judge_.weigh(&Pass::exit_s, index, false)));
    exits.back() = ticks(judge_.weigh(&Pass::exit_s, index, true));
    times.emplace_back(std::vector(kinds_.goal(), ticks(judge_.weigh(&Pass::entry_s, index))),
                       std::move(stages), std::move(exits));
  }

  const Judge& judge_;
  const Cluster& cluster_;
  const HostKinds& kinds_;
  Company company_;
};

/// Searches the placements that have one choice of settings.
class PlacementSearch {
 public:
  PlacementSearch(const Cluster& cluster, const Question& question, const RunSettings& settings,
                  const HostKinds& kinds)
      : judge_(cluster, question, settings), cluster_(cluster), kinds_(kinds) {
    if (!question.stages.empty()) {
      consider(question.stages);
      return;
    }
    using enum Proposer::Spill;
    const Proposer proposer(judge_, kinds);
    consider(proposer.propose(never));
    if (!cluster.experts.empty()) consider(proposer.propose(as_needed));
    if (best_.lacking_bytes > 0) consider(proposer.propose(as_little_as_can_be));
    consider({cluster.stage_on(0, {1, cluster.head() + 1})});
    if (best_.lacking_bytes > 0) consider(on_roomiest_hosts());
  }

  const Judged& best() const { return best_; }

  /// With `is_hasty` it stops at the first placement that is allowed.
  void improve(bool is_hasty) {
    constexpr int most_tries = 20'000;
    if (!judge_.question.stages.empty()) return;
    for (int tries = 0; tries < most_tries && !(is_hasty && best_.is_allowed());) {
      const Stages before = best_.placement.stages;
      for (const Stages& stages : neighbours_of(before)) {
        if (++tries < most_tries) consider(stages);
      }
      if (best_.placement.stages == before) return;
    }
  }

 private:
  void consider(const Stages& stages) {
    if (stages.empty()) return;
    const auto keep_if_better = [&](Judged judged) {
      if (judged.is_better_than(best_)) best_ = std::move(judged);
    };
    keep_if_better(judge_(whole_blocks(cluster_, stages, judge_.settings)));
    if (!cluster_.experts.empty() && stages.size() > 1)
      keep_if_better(judge_(ExpertDealer(judge_, stages).deal()));
  }

  /// Here a stage is its host, and the index of the cut at which it ends.
  using Ending = std::vector<std::pair<std::size_t, std::ptrdiff_t>>;

  /// A device that has no layer is left out. They are empty if the ends are out of order.
  Stages stages_of(const Ending& ending) const {
    Stages stages;
    std::ptrdiff_t from = 0;
    for (const auto& [host, to] : ending) {
      if (to < std::max<std::ptrdiff_t>(from, 1) || std::cmp_greater(to, kinds_.goal())) return {};
      if (to > from)
        stages.push_back(cluster_.stage_on(host, {kinds_.cuts()[from] + 1, kinds_.cuts()[to]}));
      from = to;
    }
    return stages.size() <= kinds_.most_stages() ? stages : Stages();
  }

  /// Divides the layers by memory, as a start from which to find what comes nearest to fitting.
  Stages on_roomiest_hosts() const {
    Ending ending;
    for (std::size_t host = 1; host < cluster_.hosts.size(); ++host) ending.emplace_back(host, 0);
    const auto room = [&](const auto& one) {
      return std::clamp(cluster_.hosts[one.first].memory_bytes, 1.0, 1e15);
    };
    std::ranges::stable_sort(ending, std::greater(), room);
    ending.resize(std::min(ending.size(), kinds_.most_stages() - 1));
    double all_bytes = 0;
    for (const auto& one : ending) all_bytes += room(one);
    double bytes = 0;
    for (auto& one : ending) {
      bytes += room(one);
      one.second = 1 + std::lround(static_cast<double>(kinds_.goal() - 1) * bytes / all_bytes);
    }
    if (ending.empty()) return {};
    ending.insert(ending.begin(), {0, 1});
    return stages_of(ending);
  }

  /// Any number of layers move from one stage to another, two stages swap their hosts, or another
  /// host comes in.
  std::vector<Stages> neighbours_of(const Stages& stages) const {
    Ending ending;
    for (const Stage& stage : stages) {
      ending.emplace_back(stage.type, std::ranges::lower_bound(kinds_.cuts(), stage.layers.last) -
                                          kinds_.cuts().begin());
    }
    std::vector<Stages> all;
    const auto add = [&](const Ending& other) {
      return !all.emplace_back(stages_of(other)).empty();
    };
    for (std::size_t first = 0; first < ending.size(); ++first) {
      for (std::size_t last = first + 1; last < ending.size(); ++last) {
        for (const int step : {-1, 1}) {
          Ending moved = ending;
          do {
            for (std::size_t i = first; i < last; ++i) moved[i].second += step;
          } while (add(moved));
        }
        Ending swapped = ending;
        std::swap(swapped[first].first, swapped[last].first);
        if (first > 0) add(swapped);
      }
    }
    for (const Ending& other : with_another_host(ending)) add(other);
    return all;
  }

  /// A host that is not in use takes a stage's place, or one of its layers.
  std::vector<Ending> with_another_host(const Ending& ending) const {
    std::vector<Ending> all;
    std::set<std::size_t> tried_kinds;
    for (std::size_t host = 1; host < cluster_.hosts.size(); ++host) {
      if (std::ranges::count(ending, host, &Ending::value_type::first) > 0 ||
          !tried_kinds.insert(kinds_.kind_of(host)).second)
        continue;
      for (std::ptrdiff_t i = 0; i < std::ssize(ending); ++i) {
        Ending other = ending;
        other[i].first = host;
        if (i > 0) all.push_back(other);
        other = ending;
        other.insert(other.begin() + i + 1, {host, other[i].second--});
        all.push_back(other);
        other = ending;
        if (i > 0) other.insert(other.begin() + i, {host, other[i - 1].second + 1});
        all.push_back(other);
      }
    }
    return all;
  }

  Judge judge_;
  const Cluster& cluster_;
  const HostKinds& kinds_;
  Judged best_;
};

}  // namespace

bool Judged::is_better_than(const Judged& other, double margin) const {
  if (lacking_bytes != other.lacking_bytes) return lacking_bytes < other.lacking_bytes;
  if (excess != other.excess) return excess < other.excess;
  return seconds < other.seconds * (1 - margin) ||
         (seconds <= other.seconds * (1 + 1e-12) &&
          placement.stages.size() < other.placement.stages.size());
}

Judged judge(const Cluster& cluster, const Question& question, const Placement& placement) {
  return Judge(cluster, question, placement.settings)(placement);
}

Judged find_placement(const Cluster& cluster, const Question& question,
                      const std::vector<RunSettings>& settings) {
  constexpr double worthwhile_gain = 0.01;
  const HostKinds kinds({&cluster.problem});
  Judged best;
  for (const RunSettings& one : settings) {
    PlacementSearch search(cluster, question, one, kinds);
    search.improve(false);
    if (search.best().is_better_than(best, worthwhile_gain)) best = search.best();
  }
  return best;
}

bool has_placement(const Cluster& cluster, const Question& question,
                   const std::vector<RunSettings>& settings) {
  const HostKinds kinds({&cluster.problem});
  return std::ranges::any_of(settings, [&](const RunSettings& one) {
    PlacementSearch search(cluster, question, one, kinds);
    search.improve(true);
    return search.best().is_allowed();
  });
}

}  // namespace shardprof::llama
