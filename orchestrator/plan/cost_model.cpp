#include "orchestrator/plan/cost_model.hpp"

#include <fmt/format.h>
#include <numeric>

#include "common/error.hpp"

namespace shardprof {

std::vector<int> Problem::cuts() const {
  std::vector<int> all(ends.empty() ? cut_bytes.size() : 1);
  std::iota(all.begin(), all.end(), 0);
  all.insert(all.end(), ends.begin(), ends.end());
  return all;
}

int Problem::usable_hosts() const {
  std::size_t hosts = 0;
  for (const HostType& type : types) hosts += type.hosts.size();
  return static_cast<int>(std::min<std::size_t>(hosts, most_stages));
}

std::vector<std::size_t> TiedWeights::stages_among(const Stages& stages) const {
  std::vector<std::size_t> holders;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const auto held = std::ranges::lower_bound(layers, stages[i].layers.first);
    if (held != layers.end() && *held <= stages[i].layers.last) holders.push_back(i);
  }
  return holders;
}

Holders hosts_of(const std::vector<std::size_t>& stages, const StepShape& step) {
  std::set<std::size_t> hosts;
  for (const std::size_t stage : stages) hosts.insert(stage % step.hosts);
  return {hosts.begin(), hosts.end()};
}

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

Problem narrowed_to(const Problem& problem, const Stages& stages) {
  Problem narrow{.cut_bytes = problem.cut_bytes,
                 .buffers = problem.buffers,
                 .most_stages = problem.usable_hosts(),
                 .token_bytes = problem.token_bytes,
                 .prompt_bytes = problem.prompt_bytes,
                 .is_one_machine = problem.is_one_machine};
  for (const auto& [name, hosts, all] : problem.types) {
    LayerRange used{problem.layers() + 1, 0};
    for (const Stage& stage : stages) {
      if (stage.type != narrow.types.size()) continue;
      used = {std::min(used.first, stage.layers.first), stage.layers.last};
    }
    Capacity own{
        all.memory_bytes, all.bytes_per_s, all.latency_s,   all.runtime_bytes, {},
        all.ranges,       all.sending_s,   all.receiving_s, all.drift,         all.reserve_bytes,
        used.first - 1};
    for (int layer = used.first; layer <= used.last; ++layer)
      own.layers.push_back(all.layer(layer));
    narrow.types.push_back({name, hosts, std::move(own)});
  }
  return narrow;
}

std::string partition_text(const Stages& stages) {
  return join(stages, ",", [](const Stage& stage) {
    return fmt::format("{},{}", stage.layers.first, stage.layers.last);
  });
}

void Capacity::set_hand_over(const std::vector<HandOver>& costs) {
  sending_s = receiving_s = {};
  for (const HandOver& cost : costs) {
    sending_s[static_cast<double>(cost.bytes)] = cost.send_s;
    receiving_s[static_cast<double>(cost.bytes)] = cost.receive_s;
  }
}

double Capacity::transfer_s(double bytes) const {
  return bytes_per_s <= 0 ? unlimited : latency_s + bytes / bytes_per_s;
}

double Capacity::exchange_s(double bytes) const {
  // A piece is copied, sent, cleared and added to twice, and each moves it as a hand-over does.
  constexpr double moves = 5;
  const double piece = std::min<double>(bytes, exchange_piece_bytes);
  const double own_s = sending_s.empty() || piece == 0 ? 0 : moves * along(sending_s, piece);
  return transfer_s(bytes) + (own_s > 0 ? own_s * bytes / piece : 0);
}

StageModel::StageModel(const Problem& problem, const Capacity& capacity, const LayerRange& layers,
                       Period period, std::optional<double> busy)
    : problem_(problem),
      capacity_(capacity),
      first_(layers.first),
      last_(layers.first - 1),
      period_(period),
      busy_(problem.is_one_machine
                ? std::min<double>(busy.value_or(problem.usable_hosts()), problem.most_at_once)
                : 1) {
  extend_to(layers.last);
}

double StageModel::layers_s() const {
  const auto measured = capacity_.ranges.find({first_, last_});
  if (measured == capacity_.ranges.end()) return summed_s();
  const RangeCost& range = measured->second;
  if (plain_s_ == 0) return range.time_s;
  if (!period_ || range.variation.empty()) return range.time_s * scaled_s_ / plain_s_;
  return range.time_s * shared_s_ / plain_s_ * range.variation[*period_ % range.variation.size()];
}

double StageModel::cost_at(const Line& by_bytes, int cut) const {
  if (by_bytes.empty() || cut == 0 || cut == problem_.layers()) return 0;
  return along(by_bytes, problem_.cut_bytes[cut]);
}

void StageModel::add(const LayerCost& layer) {
  double factor = busy_ > 1 && !layer.sharing.empty() ? along(layer.sharing, busy_) : 1;
  shared_s_ += factor * layer.time_s;
  if (period_ && !layer.variation.empty())
    factor *= layer.variation[*period_ % layer.variation.size()];
  std::optional<QueuedTime> queued = layer.queued;
  if (queued) queued = {factor * queued->launch_s, factor * queued->device_s};
  time_.add(factor * layer.time_s, queued);
  plain_s_ += layer.time_s;
  scaled_s_ += factor * layer.time_s;
  weights_.add(layer.weights_bytes, layer.shared_weights);
  largest_pass_bytes_ = std::max(largest_pass_bytes_, layer.peak_bytes);
  largest_overhead_bytes_ = std::max(largest_overhead_bytes_, layer.overhead_bytes);
  cache_bytes_ += layer.cache_bytes;
  if (problem_.step) training_.add(layer.training, factor * layer.time_s, layer.peak_bytes);
}

void StageModel::add_input_of(const LayerCost& layer) {
  largest_pass_bytes_ = std::max(largest_pass_bytes_, layer.peak_bytes + layer.input_bytes);
  largest_gap_bytes_ = std::max(largest_gap_bytes_, layer.gap_bytes);
}

void StageModel::extend_to(int last) {
  while (last_ < last) {
    const LayerCost& layer = capacity_.layer(++last_);
    add(layer);
    if (last_ > first_) add_input_of(layer);
  }
}

void StageModel::extend_back_to(int first) {
  for (; first_ > first; --first_) {
    add_input_of(capacity_.layer(first_));
    add(capacity_.layer(first_ - 1));
  }
}

bool StageModel::is_additive(const Capacity& capacity) {
  return std::ranges::none_of(capacity.layers,
                              [](const LayerCost& layer) { return layer.queued.has_value(); });
}

double StageModel::least_bytes() const {
  return capacity_.runtime_bytes + static_cast<double>(weights_.bytes()) + cache_bytes_ +
         largest_pass_bytes_ + largest_overhead_bytes_ + largest_gap_bytes_ + in_buffer_bytes();
}

double StageModel::slot_bytes(int cut) const {
  return (problem_.slot_bytes.empty() ? problem_.cut_bytes : problem_.slot_bytes)[cut];
}

double StageModel::in_buffer_bytes() const {
  const Buffers& copies = problem_.buffers;
  return slot_bytes(first_ - 1) * (first_ == 1 ? copies.in_of_first : copies.in);
}

double StageModel::out_buffer_bytes() const {
  const Buffers& copies = problem_.buffers;
  return slot_bytes(last_) * (last_ == problem_.layers() ? copies.out_of_last : copies.out);
}

StageWork StageModel::work(bool recomputes) const {
  const double both_s = layers_s();
  const double copies_s = copy_in_s() + copy_out_s();
  const double forward_s = both_s * training_.forward_share();
  const double again_s = recomputes ? both_s * training_.recomputed_share() : 0;
  const bool has_gradients =
      training_.gradient_bytes() > 0 || problem_.gradient_bytes[first_ - 1] > 0;
  // In a ring, each sends all but its own share twice: to be added up, and to hand the sum round.
  const int replicas = problem_.step->replicas;
  const bool reduces = replicas > 1 && training_.gradient_bytes() > 0;
  return {.forward_s = forward_s + copies_s,
          .backward_s = both_s - forward_s + again_s + (has_gradients ? copies_s : 0),
          .reduce_s =
              reduces ? 2 * (replicas - 1) * transfer_s(training_.gradient_bytes() / replicas) : 0,
          .optimizer_s = both_s * training_.optimizer_share()};
}

double StageModel::tied_bytes() const {
  double bytes = 0;
  for (const auto& [layers, gradient_bytes, names] : problem_.tied) {
    const auto inside =
        std::ranges::upper_bound(layers, last_) - std::ranges::lower_bound(layers, first_);
    if (inside > 0 && inside < std::ssize(layers)) bytes += gradient_bytes;
  }
  return bytes;
}

double StageModel::training_buffer_bytes() const {
  const Buffers& copies = problem_.buffers;
  return buffer_bytes() + copies.out * problem_.gradient_bytes[first_ - 1] +
         copies.in * problem_.gradient_bytes[last_] +
         (copies.in + copies.out) * std::min<double>(tied_bytes(), exchange_piece_bytes);
}

double StageModel::trained_bytes() const {
  return static_cast<double>(weights_.bytes()) + training_.gradient_bytes() +
         training_.optimizer_bytes() + training_.master_bytes() + training_buffer_bytes();
}

double StageModel::training_bytes(int held, bool recomputes) const {
  return capacity_.runtime_bytes + trained_bytes() + largest_overhead_bytes_ +
         training_.working_bytes(held, recomputes, output_bytes());
}

double StageModel::waiting_bytes(int held, bool recomputes, const StageModel& working) const {
  return trained_bytes() + held * saved_bytes(recomputes) +
         std::max(largest_overhead_bytes_ - working.largest_overhead_bytes_, 0.0);
}

StageModel model_of(const Problem& problem, const Stage& stage) {
  return {problem, problem.types[stage.type].capacity, stage.layers};
}

std::vector<StageModel> models_of(const Problem& problem, const Stages& stages, Period period) {
  const std::size_t hosts = problem.hosts_for(stages.size());
  const auto models_among = [&](const auto& busy_beside) {
    std::vector<StageModel> models;
    for (const auto& [type, host, layers] : stages) {
      models.emplace_back(problem, problem.types[type].capacity, layers, period,
                          busy_beside(models.size() % hosts));
    }
    return models;
  };
  std::vector<StageModel> models = models_among([&](std::size_t /*host*/) { return hosts; });
  if (!problem.is_one_machine) return models;
  std::vector<double> busy_s(hosts);
  for (std::size_t i = 0; i < models.size(); ++i) busy_s[i % hosts] += models[i].compute_s();
  const double all_s = std::reduce(busy_s.begin(), busy_s.end());
  const double slowest_s = std::ranges::max(busy_s);
  if (slowest_s == 0) return models;
  return models_among([&](std::size_t host) { return 1 + (all_s - busy_s[host]) / slowest_s; });
}

Simulation simulate_step(const Problem& problem, const Stages& stages, std::vector<StageWork>& work,
                         StepSimulator& simulator) {
  const auto capacity = [&](std::size_t i) -> const Capacity& {
    return problem.types[stages[i].type].capacity;
  };
  for (std::size_t i = 0; i + 1 < stages.size(); ++i) {
    const auto over_link = [&](const std::vector<double>& by_cut) {
      const double bytes = by_cut[stages[i].layers.last];
      return std::max(capacity(i).transfer_s(bytes), capacity(i + 1).transfer_s(bytes));
    };
    work[i].transfer_s = over_link(problem.cut_bytes);
    work[i].gradient_transfer_s = over_link(problem.gradient_bytes);
  }
  std::vector<Exchange> exchanges;
  for (const TiedWeights& tied : problem.tied) {
    Exchange exchange{hosts_of(tied.stages_among(stages), problem.step->shape(stages.size()))};
    if (exchange.hosts.size() < 2) continue;
    for (const std::size_t host : exchange.hosts)
      exchange.seconds = std::max(exchange.seconds, capacity(host).exchange_s(tied.gradient_bytes));
    exchange.seconds *= static_cast<double>(exchange.hosts.size() - 1);
    exchanges.push_back(std::move(exchange));
  }
  return simulator.run(work, exchanges);
}

namespace {

/// The most that a host holds during a step.
struct HostPeak {
  double bytes = 0;
  std::map<int, int> held;  // These are the most microbatches of each of its stages.
};

HostPeak peak_of(const StepShape& step, const std::vector<StageModel>& models, int host,
                 const std::function<bool(int stage)>& recomputes) {
  HostPeak peak;
  std::map<int, int> held;
  for (int stage = host; stage < step.stages(); stage += step.hosts) held[stage] = 0;
  int backward = 0;
  for (const Action& pass : passes_of(step, host)) {
    if (pass.kind == Action::Kind::forward) ++held[pass.stage];
    const StageModel& working = models[pass.stage];
    double bytes = working.training_bytes(held[pass.stage], recomputes(pass.stage));
    for (const auto& [stage, count] : held) {
      if (stage != pass.stage)
        bytes += models[stage].waiting_bytes(count, recomputes(stage), working);
    }
    peak.bytes = std::max(peak.bytes, bytes);
    peak.held[pass.stage] = std::max(peak.held[pass.stage], held[pass.stage]);
    if (pass.kind == Action::Kind::forward) continue;
    --held[pass.stage];
    if (++backward > step.stages()) break;  // From here on the order repeats, or drains.
  }
  return peak;
}

/// Where it is left open, a host's stages all recompute if it would not fit otherwise.
void add_training(PipelineCost& total, const Step& step, const std::vector<StageModel>& models,
                  int host, double memory_bytes) {
  const StepShape shape = step.shape(models.size());
  bool all_do = step.recompute == Recompute::always;
  const auto recomputes = [&](int stage) {
    return step.recomputing ? step.recomputing->contains(stage) : all_do;
  };
  HostPeak peak = peak_of(shape, models, host, recomputes);
  if (step.recompute == Recompute::where_needed && !step.recomputing &&
      peak.bytes >= memory_bytes) {
    HostPeak smaller = peak_of(shape, models, host, [](int /*stage*/) { return true; });
    all_do = smaller.bytes < peak.bytes;
    if (all_do) peak = std::move(smaller);
  }
  for (const auto& [stage, held] : peak.held) {
    const StageModel& model = models[stage];
    StageCost& cost = total.stages[stage];
    cost.training = {.work = model.work(recomputes(stage)),
                     .recomputes = recomputes(stage),
                     .held = held,
                     .weights_bytes = static_cast<double>(model.weights_bytes()),
                     .gradient_bytes = model.training().gradient_bytes(),
                     .optimizer_bytes = model.training().optimizer_bytes(),
                     .master_bytes = model.training().master_bytes(),
                     .saved_bytes = held * model.saved_bytes(recomputes(stage))};
    cost.compute_s = cost.training->work.forward_s + cost.training->work.backward_s;
    cost.hand_over_s *= 2;
    cost.memory_bytes = peak.bytes;
  }
}

void add_step(PipelineCost& total, const Problem& problem, const Stages& stages) {
  std::vector<StageWork> work;
  work.reserve(stages.size());
  for (const StageCost& stage : total.stages) work.push_back(stage.training->work);
  StepSimulator simulator = problem.step->simulator();
  const Simulation step = simulate_step(problem, stages, work, simulator);
  total.step_s = step.end_s;
  for (std::size_t i = 0; i < step.actions.size(); ++i) {
    const Action& action = simulator.actions()[i];
    if (action.kind != Action::Kind::optimizer) continue;
    total.stages[action.stage].training->work = work[action.stage];
    total.stages[action.stage].training->optimizer_start_s = step.actions[i].start_s;
  }
}

void add_pass(PipelineCost& total) {
  const std::vector<Action> actions = pass_actions(1, static_cast<int>(total.stages.size()));
  std::vector<double> seconds(actions.size());
  std::ranges::transform(actions, seconds.begin(), [&](const Action& action) {
    const StageCost& stage = total.stages[action.stage];
    return action.kind == Action::Kind::forward ? stage.compute_s : stage.transfer_s;
  });
  Simulation pass = simulate(actions, seconds);
  total.latency_s = pass.end_s;
  total.busy_s = std::move(pass.busy_s);
}

}  // namespace

PipelineCost cost_of(const Problem& problem, const Stages& stages, Period period) {
  const std::vector<StageModel> models = models_of(problem, stages, period);
  PipelineCost total;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const StageModel& stage = models[i];
    StageCost cost{.compute_s = stage.compute_s(),
                   .hand_over_s = stage.hand_over_s(),
                   .memory_bytes = stage.bytes(),
                   .cache_bytes = stage.cache_bytes()};
    if (i + 1 < stages.size()) {
      cost.transfer_s = std::max(stage.send_s(), models[i + 1].receive_s());
    } else if (i > 0) {
      cost.transfer_s = std::max(stage.return_s(), models[0].return_s());
    }
    total.stages.push_back(cost);
  }
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const double memory_bytes = problem.types[stages[i].type].capacity.memory_bytes;
    if (problem.step && i < problem.hosts_for(stages.size()))
      add_training(total, *problem.step, models, static_cast<int>(i), memory_bytes);
    StageCost& cost = total.stages[i];
    cost.headroom_bytes = memory_bytes - cost.memory_bytes;
    if (cost.time_s() > total.bottleneck_s()) total.slowest = i;
    total.fits = total.fits && cost.headroom_bytes > 0;
  }
  add_pass(total);
  if (problem.step) add_step(total, problem, stages);
  return total;
}

std::set<int> recomputing_stages(const Problem& problem, const Stages& stages) {
  const PipelineCost cost = cost_of(problem, stages);
  std::set<int> found;
  for (int i = 0; i < std::ssize(stages); ++i) {
    if (cost.stages[i].training.value().recomputes) found.insert(i);
  }
  return found;
}

}  // namespace shardprof
