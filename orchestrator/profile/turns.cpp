#include "orchestrator/profile/turns.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

/// A pass this long evens out short disturbances by itself, so that few of them are needed.
constexpr double long_pass_s = 0.1;
/// What a pool's layers take in one turn, if its time is among the least sure, and otherwise.
constexpr double needy_turn_s = 0.2;
constexpr double other_turn_s = 0.05;
/// Each process has its own luck with memory, which so many of them even out.
constexpr std::size_t least_team = 3;
/// An interval needs so many turns, and a median needs them to leave one out.
constexpr std::size_t least_turns = 3;
constexpr double unknown_margin = 0.25;

/// A layer differs from its pool beyond this ratio, which luck with memory seldom reaches.
constexpr double differing_ratio = 1.1;
/// A worker's first pass also compiles the layer, and so varies more.
constexpr double differing_first_ratio = 1.25;

/// There must be a value.
double middle_of(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

double distance_of(double ratio) { return std::max(ratio, 1 / ratio); }

std::size_t passes_within(double seconds, double pass_s, std::size_t most) {
  const double count = pass_s > 0 ? std::ceil(seconds / pass_s) : static_cast<double>(most);
  return static_cast<std::size_t>(std::clamp(count, 1.0, static_cast<double>(most)));
}

template <typename Layers>
std::vector<Job*> jobs_of(Layers layers) {
  // They lie in one vector, in the order of the group.
  std::ranges::sort(layers);
  layers.erase(std::ranges::unique(layers).begin(), layers.end());
  std::vector<Job*> jobs(layers.size());
  std::ranges::transform(layers, jobs.begin(), [](const auto* layer) { return layer->job; });
  return jobs;
}

/// Returns one list of the layers' samples, by the turn in which they were taken.
template <typename Layers>
std::map<int, std::vector<double>> by_turn(const Layers& layers, std::size_t workload,
                                           std::vector<double> Samples::* list) {
  std::map<int, std::vector<double>> turns;
  for (const auto* layer : layers) {
    const std::vector<double>& values = layer->job->samples_at(workload).*list;
    const std::vector<int>& taken_in = layer->turns[workload];
    for (std::size_t i = 0; i < std::min(values.size(), taken_in.size()); ++i)
      turns[taken_in[i]].push_back(values[i]);
  }
  return turns;
}

/// They are in the order taken.
template <typename Layers>
Samples joined_samples(const Layers& layers, std::size_t workload) {
  Samples all;
  for_each_field<Samples>([&](const auto& field) {
    for (const auto& [turn, values] : by_turn(layers, workload, field.member))
      std::ranges::copy(values, std::back_inserter(all.*field.member));
  });
  return all;
}

/// Returns each layer's samples, as ratios to the median of the other layers in the same turn.
template <typename Layers>
std::vector<std::vector<double>> ratios_to_others(const Layers& layers, std::size_t workload) {
  const bool has_parts = !layers.front()->job->samples.compute_s.empty();
  const auto list = has_parts ? &Samples::compute_s : &Samples::total_s;
  std::map<int, std::vector<double>> turns = by_turn(layers, workload, list);
  for (auto& [turn, values] : turns) std::ranges::sort(values);
  std::vector<std::vector<double>> all;
  for (const auto* layer : layers) {
    std::vector<double>& ratios = all.emplace_back();
    const std::vector<double>& own_s = layer->job->samples_at(workload).*list;
    for (std::size_t i = 0; i < std::min(own_s.size(), layer->turns[workload].size()); ++i) {
      const std::vector<double>& values = turns.at(layer->turns[workload][i]);
      const std::size_t others = values.size() - 1;
      if (others == 0 || values.front() <= 0) continue;
      const auto other = [&](std::size_t rank) {
        return values[values[rank] < own_s[i] ? rank : rank + 1];
      };
      ratios.push_back(own_s[i] / std::midpoint(other((others - 1) / 2), other(others / 2)));
    }
  }
  return all;
}

}  // namespace

Turns::Turns(const std::vector<Member>& members, const StoppingRule& rule, std::uint64_t cold_bytes)
    : rule_(rule), cold_bytes_(cold_bytes), workloads_(1) {
  layers_.reserve(members.size());
  std::map<std::string, std::size_t> numbers;
  for (const auto& [job, work, weight] : members) {
    if (job->others.size() + 1 >= workloads_.size()) workloads_ = job->workloads();
    Layer& layer = layers_.emplace_back(Layer{job, weight});
    // Samples from an earlier run or group count as turns before the first of this one.
    for (std::size_t index = 0; index <= job->others.size(); ++index) {
      std::vector<int>& turns = layer.turns.emplace_back(job->samples_at(index).total_s.size());
      std::iota(turns.begin(), turns.end(), -most_samples);
    }
    const std::size_t number =
        work.empty() ? pools_.size() : numbers.try_emplace(work, pools_.size()).first->second;
    if (number == pools_.size()) pools_.emplace_back();
    pools_[number].layers.push_back(&layer);
  }
  spent_s_.resize(workloads_.size());
  if (workloads_[0].generates())
    prompt_ = std::ranges::max_element(workloads_, {}, &Workload::tokens) - workloads_.begin();
}

void Turns::review() {
  const auto has_left = [](const Layer* one) { return one->job->state != Job::State::running; };
  for (Equals& pool : pools_) {
    if (std::erase_if(pool.layers, has_left) > 0) pool = {pool.layers};
  }
  std::erase_if(pools_, [](const Equals& pool) { return pool.layers.empty(); });
  for (std::size_t i = 0; i < pools_.size();) i += part_one(pools_[i]) ? 0 : 1;
}

// Telling a layer from its pool

/// Whether the pass that filled that layer's cache took far more or less than its neighbours' did.
bool Turns::begins_unlike(const Equals& pool, std::size_t place) {
  constexpr std::size_t reach = 3;
  std::vector<double> near_s;
  const std::size_t end = std::min(place + reach + 1, pool.layers.size());
  for (std::size_t i = place - std::min(place, reach); i < end; ++i) {
    const auto& first = pool.layers[i]->job->first_prompt;
    if (i != place && first) near_s.push_back(first->seconds);
  }
  const auto& own = pool.layers[place]->job->first_prompt;
  return own && !near_s.empty() &&
         distance_of(own->seconds / middle_of(near_s)) > differing_first_ratio;
}

/// Finds the suspects. If any differ in turn after turn, the farthest becomes a pool of its own.
bool Turns::part_one(Equals& pool) {
  pool.suspects.clear();
  if (pool.layers.size() < 2) return false;
  Layer* farthest = nullptr;
  double most = 0;
  for (const std::size_t workload : std::set{std::size_t{0}, prompt_}) {
    const std::size_t least = workload == 0 ? least_samples : least_turns;
    const std::vector<std::vector<double>> ratios = ratios_to_others(pool.layers, workload);
    for (std::size_t i = 0; i < ratios.size(); ++i) {
      Layer* layer = pool.layers[i];
      if (workload != 0 && layer->turns[workload].empty() && begins_unlike(pool, i))
        pool.suspects[workload].push_back(layer);
      const double distance = ratios[i].empty() ? 1 : distance_of(middle_of(ratios[i]));
      if (distance <= differing_ratio) continue;
      pool.suspects[workload].push_back(layer);
      const MedianInterval range = summarise(ratios[i]).median;
      if (ratios[i].size() >= least && (range.low > 1 || range.high < 1) && distance > most)
        std::tie(farthest, most) = std::pair(layer, distance);
    }
  }
  if (farthest == nullptr) return false;
  std::erase(pool.layers, farthest);
  std::erase_if(pool.teams,
                [&](const auto& team) { return std::ranges::count(team.second, farthest) > 0; });
  pool.known.clear();
  pools_.push_back({{farthest}});
  return true;
}

// Who runs

/// Each workload has other layers, spread over the pool. Their number follows the first one's time.
Turns::Layers Turns::team_of(Equals& pool, std::size_t workload) const {
  if (workload == 0) return pool.layers;
  const std::size_t count = pool.layers.size();
  const Job& first = *pool.layers[workload % count]->job;
  if (workload > first.others.size()) return {};
  if (pool.teams.contains(workload)) return pool.teams.at(workload);
  const Series& series = first.others[workload - 1];
  if (!series.warm) return {pool.layers[workload % count]};
  const std::size_t to_be_cold =
      cold_bytes_ / std::max<std::uint64_t>(first.loaded.weights_bytes, 1);
  const std::size_t size = passes_within(needy_turn_s, series.last_turn_s,
                                         std::min(count, std::max(least_team, to_be_cold + 1)));
  Layers& team = pool.teams[workload];
  for (std::size_t i = 0; i < size; ++i)
    team.push_back(pool.layers[(workload + i * count / size) % count]);
  return team;
}

std::vector<Job*> Turns::to_warm_up(std::size_t workload) {
  // With the whole prompt, which each worker has run, these show the most memory that it takes.
  const auto is_largest = [&](const auto& size_of) {
    return workloads_[workload] == std::ranges::max(workloads_, {}, size_of);
  };
  const bool is_for_all =
      is_largest([](const Workload& one) { return std::pair(one.batch, one.context); }) ||
      is_largest([](const Workload& one) { return one.batch * one.context; });
  Layers cold;
  for (Equals& pool : pools_) {
    const Job& leader = *pool.layers.front()->job;
    Layers wanted = is_for_all ? pool.layers : team_of(pool, workload);
    if (workload != 0 && !is_for_all)
      std::ranges::copy(pool.suspects[workload], std::back_inserter(wanted));
    for (Layer* layer : wanted) {
      Job& job = *layer->job;
      if (workload > 0) {
        if (workload <= job.others.size() && !job.others[workload - 1].warm) cold.push_back(layer);
        continue;
      }
      const bool follows =
          &job != &leader && !rule_.warmup_passes &&
          job.warmups_s.size() >= warmup_passes_like(leader.warm ? leader.warmups_s.size() : 0);
      job.warm = job.warm || (follows && leader.warm);
      if (!job.warm && !follows) cold.push_back(layer);
    }
  }
  return jobs_of(cold);
}

bool Turns::is_warm() {
  for (std::size_t workload = 0; workload < workloads_.size(); ++workload) {
    if (!to_warm_up(workload).empty()) return false;
  }
  return true;
}

Turns::Layers Turns::turn_of(Equals& pool, std::size_t workload, bool is_needy) const {
  Layers team = team_of(pool, workload);
  const auto lacks_own = [](const Layer* one) { return one->turns[0].size() < least_samples; };
  if (team.size() < 2 && pool.layers.size() < 2) return team;
  if (workload == 0 && std::ranges::any_of(team, lacks_own)) return team;
  Layers turn = pool.suspects[workload];
  const Known known = known_of(pool, workload);
  // A suspect is judged by the others in its turn.
  const bool wants_many = is_needy || !turn.empty() || known.turns < least_turns;
  const std::size_t count =
      passes_within(wants_many ? needy_turn_s : other_turn_s, known.time_s, team.size());
  for (std::size_t i = 0; i < count; ++i)
    turn.push_back(team[pool.taken[workload]++ % team.size()]);
  if (turn.size() > count && team.size() > 1 && jobs_of(turn).size() == 1)
    turn.push_back(team[pool.taken[workload]++ % team.size()]);
  return turn;
}

std::vector<Job*> Turns::begin_turn(std::size_t workload) {
  std::vector<double> errors_s;
  for (const Equals& pool : pools_) {
    const Known known = known_of(pool, workload);
    errors_s.push_back(known.total_s * known.margin);
  }
  Layers turn;
  const double largest_s = std::ranges::max(errors_s);
  const bool is_late = !has_time();
  for (std::size_t i = 0; i < pools_.size(); ++i) {
    // A short layer that still lacks a sample is not worth a long one's pass.
    const bool is_long = workload != 0 && known_of(pools_[i], workload).time_s >= long_pass_s;
    if (is_late && is_long && !rule_.joint_rest_s && !lacks_least(pools_[i], workload, true))
      continue;
    const bool is_needy = 2 * errors_s[i] >= largest_s;
    std::ranges::copy(turn_of(pools_[i], workload, is_needy), std::back_inserter(turn));
  }
  std::erase_if(turn, [&](const Layer* one) {
    return is_full(one->job->samples_at(workload).total_s.size(), rule_);
  });
  return jobs_of(turn);
}

/// A long warm-up counts as a sample once another pass shows that it was no slower.
void Turns::keep_untimed(Layer& layer, std::size_t workload, double other_s) {
  constexpr double agreeing_ratio = 1.05;
  Series& series = layer.job->others[workload - 1];
  if (!series.untimed || series.untimed->total_s < long_pass_s || rule_.iterations ||
      rule_.warmup_passes || distance_of(series.untimed->total_s / other_s) > agreeing_ratio)
    return;
  add_sample(series.samples, *std::exchange(series.untimed, {}));
  layer.turns[workload].push_back(turn_ - 1);
  for (Equals& pool : pools_) pool.known.erase(workload);
}

/// A batch runs the same products at a short context and at a long one. If the two warm-ups agree,
/// neither has had anything to set up.
void Turns::end_warm_up() {
  for (Layer& layer : layers_) {
    std::vector<std::pair<Workload, double>> untimed;
    for (const Series& series : layer.job->others) {
      if (series.untimed) untimed.emplace_back(series.workload, series.untimed->total_s);
    }
    for (std::size_t workload = 1; workload <= layer.job->others.size(); ++workload) {
      const Workload& one = layer.job->others[workload - 1].workload;
      for (const auto& [other, other_s] : untimed) {
        if (one != other && one.tokens == other.tokens && one.batch == other.batch &&
            one.without_flash == other.without_flash)
          keep_untimed(layer, workload, other_s);
      }
    }
  }
}

void Turns::end_turn(std::size_t workload, double spent_s) {
  turn_ += 2;  // The odd numbers are for warm-ups that count.
  spent_s_[workload] += spent_s;
  for (Equals& pool : pools_) pool.known.erase(workload);
  for (Layer& layer : layers_) {
    if (workload >= layer.turns.size()) continue;
    const std::size_t count = layer.job->samples_at(workload).total_s.size();
    if (count == layer.turns[workload].size()) continue;
    layer.turns[workload].resize(count, turn_);
    if (workload == 0) continue;
    keep_untimed(layer, workload, layer.job->samples_at(workload).total_s.back());
    layer.job->others[workload - 1].untimed.reset();
  }
}

// What is known

/// Layers that are timed in one turn share the machine's speed, so each turn counts as one sample.
Turns::Known Turns::known_of(const Equals& pool, std::size_t workload) const {
  const auto [entry, is_new] = pool.known.try_emplace(workload);
  Known& known = entry->second;
  if (!is_new || workload >= pool.layers.front()->turns.size()) return known;
  const auto has_all = [&](const Layer* one) {
    return is_full(one->turns[workload].size(), rule_);
  };
  known.is_full = std::ranges::all_of(pool.layers, has_all);
  if (rule_.iterations) return known;
  for (const auto list : {&Samples::compute_s, &Samples::total_s}) {
    std::vector<double> medians;
    known.samples = 0;
    for (const auto& [turn, values] : by_turn(pool.layers, workload, list)) {
      medians.push_back(middle_of(values));
      known.samples += values.size();
    }
    const Summary summary = summarise(medians);
    known.margin = std::max(known.margin, summary.margin());
    std::tie(known.time_s, known.turns) = std::pair(summary.p50, medians.size());
  }
  if (known.turns < 2) known.margin = unknown_margin;
  for (const Layer* layer : pool.layers) known.total_s += layer->weight * known.time_s;
  // Each row will hold all the pool's samples of a further workload.
  if (workload > 0) known.is_full = is_full(known.samples, rule_);
  return known;
}

Turns::Layers Turns::suspects_of(const Equals& pool, std::size_t workload) {
  return pool.suspects.contains(workload) ? pool.suspects.at(workload) : Layers();
}

/// Whether the pool needs another turn even if time is up. `is_long` is of most of the workload.
bool Turns::lacks_least(const Equals& pool, std::size_t workload, bool is_long) const {
  const Known known = known_of(pool, workload);
  const bool needs_one = !is_key(workload) && (is_long || known.time_s >= long_pass_s);
  if (rule_.iterations || known.turns < (needs_one ? 1 : least_turns)) return true;
  const std::size_t least = workload == 0 ? least_samples : least_turns;
  return std::ranges::any_of(workload == 0 ? pool.layers : suspects_of(pool, workload),
                             [&](const Layer* one) { return one->turns[workload].size() < least; });
}

/// The layers' margins are weighted by their times, which bounds that of their sum even if all err
/// alike. A range is a figure by itself.
Turns::Need Turns::need_of(std::size_t workload) const {
  std::vector<std::pair<const Equals*, Known>> open;
  double layers_s = 0;
  Known heaviest;
  for (const Equals& pool : pools_) {
    if (pool.layers.front()->weight == 0) continue;
    const Known known = known_of(pool, workload);
    if (pool.layers.front()->job->as_layer) layers_s += known.total_s;
    if (known.total_s > heaviest.total_s) heaviest = known;
    if (!known.is_full) open.emplace_back(&pool, known);
  }
  const bool is_long = workload != 0 && heaviest.time_s >= long_pass_s;
  Need need;
  double error_s = 0;
  for (auto& [pool, known] : open) {
    need.lacks_least = need.lacks_least || lacks_least(*pool, workload, is_long);
    const bool is_early = (!is_long && known.samples < least_to_converge) ||
                          (is_key(workload) && known.turns < least_samples);
    const double margin = std::max(known.margin, is_early ? 2 * target_margin : 0);
    const Job& job = *pool->layers.front()->job;
    if (job.as_layer) error_s += known.total_s * margin;
    if (job.as_range) need.margin = std::max(need.margin, margin);
    if (!suspects_of(*pool, workload).empty())
      need.margin = std::max(need.margin, 2 * target_margin);
  }
  if (layers_s > 0) need.margin = std::max(need.margin, error_s / layers_s);
  return need;
}

bool Turns::rests(std::size_t workload) const {
  if (workload == 0) return false;
  const auto samples_at = [&](std::size_t index) {
    std::size_t least = SIZE_MAX;
    for (const Equals& pool : pools_) {
      if (pool.layers.front()->weight > 0) least = std::min(least, known_of(pool, index).samples);
    }
    return least;
  };
  Workload other = workloads_[workload];
  other.without_flash = !other.without_flash;
  const std::size_t twin = std::ranges::find(workloads_, other) - workloads_.begin();
  return has_taken_long(samples_at(workload), spent_s_[workload], rule_) ||
         (twin > 0 && twin < workloads_.size() &&
          is_far_behind(samples_at(workload), spent_s_[workload], samples_at(twin), spent_s_[twin],
                        rule_));
}

std::optional<double> Turns::conversation_s() const {
  if (prompt_ == 0) return std::nullopt;
  // The main workload is a token in the middle of the answer.
  const auto tokens = static_cast<double>(2 * (workloads_[0].context - workloads_[prompt_].tokens));
  double seconds = 0;
  for (const Equals& pool : pools_) {
    seconds += static_cast<double>(pool.layers.size()) *
               (known_of(pool, prompt_).time_s + tokens * known_of(pool, 0).time_s);
  }
  return seconds;
}

bool Turns::has_time() const {
  return !is_time_up(rounds_, std::reduce(spent_s_.begin(), spent_s_.end()), conversation_s(),
                     rule_);
}

std::vector<std::size_t> Turns::next_round() {
  const bool is_late = !has_time();
  std::vector<Need> needs;
  double worst = 0;
  for (std::size_t workload = 0; workload < workloads_.size(); ++workload) {
    Need& need = needs.emplace_back(rests(workload) ? Need{} : need_of(workload));
    if (is_late || need.margin <= target_margin) need.margin = 0;
    // Every plan has these two, while each of the others only shapes a curve.
    if (is_key(workload)) need.margin *= 2;
    worst = std::max(worst, need.margin);
  }
  std::vector<std::size_t> round;
  for (std::size_t place = 1; place <= needs.size(); ++place) {
    const Need& need = needs[place % needs.size()];
    const bool is_among_worst = rule_.joint_rest_s || 2 * need.margin >= worst;
    if (need.lacks_least || (need.margin > 0 && is_among_worst))
      round.push_back(place % needs.size());
  }
  return round;
}

// The end

bool Turns::is_pooled(const Job& job) const {
  return std::ranges::any_of(pools_, [&](const Equals& pool) {
    return pool.layers.size() > 1 && std::ranges::count(pool.layers, &job, &Layer::job) > 0;
  });
}

void Turns::share_samples() {
  for (const Equals& pool : pools_) {
    if (pool.layers.size() < 2) continue;
    std::vector<double> medians;
    for (const Layer* layer : pool.layers)
      medians.push_back(middle_of(layer->job->samples.in_stage_s()));
    const Summary own = summarise(medians);
    Pooled all{{pool.layers.front()->job->range.first, static_cast<int>(medians.size()),
                known_of(pool, 0).margin, own.mean > 0 ? own.stddev / own.mean : 0},
               joined_samples(pool.layers, 0)};
    std::optional<FirstPrompt> theirs;  // It is that of the layer which gives the prompt's peak.
    for (std::size_t workload = 1; workload < workloads_.size(); ++workload) {
      const Job& largest = *std::ranges::max(pool.layers, {}, [&](const Layer* one) {
                              return one->job->others[workload - 1].peak_bytes;
                            })->job;
      all.others.push_back(largest.others[workload - 1]);
      all.others.back().samples = joined_samples(pool.layers, workload);
      if (workload == prompt_) theirs = largest.first_prompt;
    }
    for (const Layer* layer : pool.layers) {
      Job& job = *layer->job;
      job.pooled = all;
      for (std::size_t i = 0; i < job.others.size(); ++i) {
        std::uint64_t& peak = job.pooled->others[i].peak_bytes;
        if (job.others[i].peak_bytes > 0) {
          peak = job.others[i].peak_bytes;
        } else if (i + 1 == prompt_ && theirs && job.first_prompt) {
          // Its experts may have been given more of the prompt's tokens.
          peak += std::max(job.first_prompt->peak_bytes, theirs->peak_bytes) - theirs->peak_bytes;
        }
      }
    }
  }
}

}  // namespace shardprof
