#include "orchestrator/plan/workloads/llama/costs.hpp"

#include <cmath>

namespace shardprof::llama {
namespace {

/// Each micro-batch has a fixed cost, so the factor is about linear in the inverse of its size.
Line micro_batch_factors(const Cluster& cluster, const Host& host) {
  Line line;
  for (const Alternative& one : host.alternatives) {
    if (one.micro_batch > 0) line[1.0 / one.micro_batch] = one.factor;
  }
  // The trial's prompt may have been shorter than the profile's micro-batch.
  const int profiled = std::min(cluster.settings.micro_batch, host.prompt);
  line[1.0 / profiled] = 1;
  return line;
}

}  // namespace

Company::Company(const Cluster& cluster, const Stages& stages, const RunSettings& settings) {
  for (const Stage& stage : stages) {
    const Host& host = cluster.hosts[stage.type];
    if (lender == 0 && settings.lends && host.is_lent) lender = stage.type;
    unpacks = unpacks || host.has_host_buffer;
  }
}

bool overlaps(const Cluster& cluster, const Placement& placement) {
  const Stages& stages = placement.stages;
  const auto can = [&](const Stage& stage) { return cluster.hosts[stage.type].overlaps; };
  return stages.size() > 2 && stages[0].layers.last == 1 && !cluster.has_blas &&
         std::ranges::all_of(std::span(stages).subspan(1), can) &&
         placement == whole_blocks(cluster, stages, placement.settings);
}

bool is_micro_batch_known(const Cluster& cluster, int micro_batch, int prompt) {
  const int size = std::min(micro_batch, prompt);
  if (size == std::min(cluster.settings.micro_batch, prompt)) return true;
  return std::ranges::all_of(cluster.hosts, [&](const Host& host) {
    const Line line = micro_batch_factors(cluster, host);
    return line.size() > 1 && line.begin()->first <= 1.0 / size &&
           1.0 / size <= line.rbegin()->first;
  });
}

// Time

Pass::Pass(const Cluster& cluster, const RunSettings& settings,
           const std::vector<int>& server_threads, const Workload& workload, int span)
    : cluster_(cluster),
      settings_(settings),
      server_threads_(server_threads),
      workload_(workload),
      span_(span),
      tokens_(workload.batch * workload.tokens),
      micro_batches_((tokens_ + settings.micro_batch - 1) / settings.micro_batch),
      times_(cluster.hosts.size()) {
  const bool has_cache =
      std::ranges::any_of(cluster.hosts[0].layers.at(settings.flash_attention),
                          [](const LayerCurves& one) { return one.whole.kv_bytes_per_token > 0; });
  const double entry_bytes = !has_cache ? 0 : settings.flash_attention ? 2 : 4;
  for (std::int64_t done = 0; done < tokens_; done += settings.micro_batch) {
    const std::int64_t count = std::min<std::int64_t>(settings.micro_batch, tokens_ - done);
    const std::int64_t context = workload.tokens > 1 ? done + count : workload.context;
    mask_bytes_ += entry_bytes * static_cast<double>(count * in_whole_steps(context));
    if (count < llama_lent_tokens) continue;
    ++lent_micro_batches_;
    lent_share_ += static_cast<double>(count) / static_cast<double>(tokens_);
  }
}

const Pass::HostTimes& Pass::times_on(std::size_t index) const {
  HostTimes& times = times_[index];
  if (!times.dense_s.empty()) return times;
  const Host& host = cluster_.hosts[index];
  const std::string phase = phase_of(workload_);
  const int threads = index > 0     ? server_threads_[index]
                      : tokens_ > 1 ? settings_.prompt_threads
                                    : settings_.threads;
  double factor = host.factor_with_threads(phase, threads);
  // A server never repacks its weights.
  (index == 0 ? times.unpacked_factor : factor) *= host.unpacked_factor(phase);
  if (workload_.kind == Workload::Kind::prefill) {
    const Line line = micro_batch_factors(cluster_, host);
    const auto at = [&](std::int64_t size) {
      return along(line, 1 / static_cast<double>(std::min(size, tokens_)));
    };
    factor *= at(settings_.micro_batch) / at(cluster_.settings.micro_batch);
  }

  // Like experts share their mean, or noise would scatter the ones that a plan moves.
  std::map<int, std::pair<double, int>> alike;
  for (const LayerCurves& curves : host.layers.at(settings_.flash_attention)) {
    const Layer& layer = cluster_.layers[times.dense_s.size()];
    const double whole_s = curves.whole.at(workload_, span_).time_s;
    const double experts_s =
        layer.expert_bytes > 0 ? std::min(curves.experts.at(workload_).time_s, whole_s) : 0;
    times.dense_s.push_back(factor * (whole_s - experts_s));
    auto& [sum_s, count] = alike[layer.like];
    sum_s += factor * experts_s;
    ++count;
  }
  for (const Layer& layer : cluster_.layers)
    times.experts_s.push_back(alike[layer.like].first / alike[layer.like].second);

  const auto leave_out = [&](int layer, double bytes, double transfers) {
    times.dense_s[layer] =
        std::max(times.dense_s[layer] - host.profiled_link.seconds(bytes, transfers), 0.0);
  };
  leave_out(1, hidden_bytes(0, false) + mask_bytes_, static_cast<double>(micro_batches_));
  leave_out(cluster_.head(), cluster_.logits_bytes * static_cast<double>(workload_.batch), 1);
  return times;
}

// From the last block's experts on, only the tokens that get logits go further.
double Pass::hidden_bytes(int layer, bool of_experts) const {
  const bool is_late = layer > cluster_.last_block || (of_experts && layer == cluster_.last_block);
  return cluster_.hidden_bytes * static_cast<double>(is_late ? workload_.batch : tokens_);
}

std::size_t Pass::computing(std::size_t host, int layer, bool of_experts,
                            const Company& company) const {
  const bool is_lent = host == 0 && lent_micro_batches_ > 0 && layer > 0 &&
                       cluster_.hosts[company.lender].is_tried &&
                       hidden_bytes(layer, of_experts) == hidden_bytes(0, false);
  return is_lent ? company.lender : host;
}

double Pass::held_s(std::size_t host, int layer, bool of_experts, const Company& company) const {
  const auto on = [&](std::size_t own) {
    const HostTimes& times = times_on(own);
    return (of_experts ? times.experts_s : times.dense_s)[layer] *
           (company.unpacks ? times.unpacked_factor : 1);
  };
  const std::size_t lender = computing(host, layer, of_experts, company);
  if (lender == host) return on(host);
  // Only the experts that some token of the micro-batch has chosen are copied.
  const Layer& sizes = cluster_.layers[layer];
  const auto copies = static_cast<double>(lent_micro_batches_);
  const double unchosen = std::pow(1 - sizes.used_experts / sizes.experts,
                                   lent_share_ * static_cast<double>(tokens_) / copies);
  const double bytes = of_experts ? sizes.expert_bytes * (1 - unchosen) : sizes.dense_bytes;
  return lent_share_ * on(lender) + (1 - lent_share_) * on(host) +
         cluster_.hosts[lender].link.seconds(copies * bytes, copies);
}

double Pass::dense_s(std::size_t host, int layer, const Company& company) const {
  return held_s(host, layer, false, company);
}

double Pass::experts_s(std::size_t host, int layer, const Company& company) const {
  return held_s(host, layer, true, company);
}

double Pass::interruption_s(std::size_t host) const {
  const Host& own = cluster_.hosts[host];
  return static_cast<double>(micro_batches_) * (own.split_s + 2 * own.link.latency_s);
}

double Pass::detour_s(std::size_t host, std::size_t of_experts, int layer,
                      const Company& company) const {
  const std::size_t from = computing(host, layer, false, company);
  const std::size_t to = computing(of_experts, layer, true, company);
  if (from == to) return 0;
  const double bytes = hidden_bytes(layer, true) * (1 + cluster_.layers[layer].used_experts);
  const auto on = [&](std::size_t end) {
    return cluster_.hosts[end].link.seconds(bytes, 2 * static_cast<double>(micro_batches_)) +
           interruption_s(end);
  };
  return on(from) + on(to);
}

double Pass::entry_s(std::size_t host) const {
  return cluster_.hosts[host].link.seconds(hidden_bytes(0, false) + mask_bytes_,
                                           static_cast<double>(micro_batches_));
}

double Pass::exit_s(std::size_t host, bool ends_model) const {
  const Link& link = cluster_.hosts[host].link;
  return ends_model ? link.seconds(cluster_.logits_bytes * static_cast<double>(workload_.batch))
                    : link.seconds(hidden_bytes(0, false), static_cast<double>(micro_batches_));
}

/// Follows a pass from host to host, and then lists it as actions for the simulator.
class Pass::Walk {
 public:
  Walk(const Pass& pass, const Placement& placement, Period period)
      : pass_(pass),
        cluster_(pass.cluster_),
        placement_(placement),
        period_(period),
        company_(cluster_, placement.stages, placement.settings),
        has_mask_(cluster_.hosts.size()) {
    for (auto* list : {&times_.compute_s, &times_.link_s, &times_.arrival_s})
      list->resize(cluster_.hosts.size());
    for (const Stage& stage : placement.stages) {
      for (int layer = stage.layers.first - 1; layer < stage.layers.last; ++layer)
        pass_layer(stage.type, layer);
    }
  }

  RelayTimes finish() {
    const std::size_t last = legs_.back().host;
    const double logits_s = pass_.exit_s(last, true);
    times_.link_s[last] += logits_s;
    times_.arrival_s[last] += logits_s;
    const bool is_spread = pass_.micro_batches_ > 1 && overlaps(cluster_, placement_);
    const std::int64_t size = is_spread ? placement_.settings.micro_batch : pass_.tokens_;
    std::vector<Action> actions;
    std::vector<double> seconds;
    for (std::int64_t done = 0; done < pass_.tokens_; done += size) {
      const double share = static_cast<double>(std::min(size, pass_.tokens_ - done)) /
                           static_cast<double>(pass_.tokens_);
      int before = Action::none;
      for (int i = 0; i < std::ssize(legs_); ++i) {
        const Leg& leg = legs_[i];
        const int device = is_spread ? 2 * static_cast<int>(leg.host) : 0;
        const int link = is_spread && leg.is_direct ? device + 1 : 0;
        const auto item = static_cast<int>(done / size);
        actions.push_back({Action::Kind::transfer, i, item, link, before});
        before = static_cast<int>(actions.size());
        actions.push_back({Action::Kind::forward, i, item, device, before - 1});
        seconds.insert(seconds.end(), {share * leg.transfer_s, share * leg.compute_s});
      }
    }
    times_.total_s = simulate(actions, seconds).end_s + logits_s;
    return std::move(times_);
  }

 private:
  /// A stretch of work on one host, with the transfer that leads to it.
  struct Leg {
    std::size_t host = 0;
    bool is_direct = false;  // It goes from one GPU to another, and does not hold up the main host.
    double transfer_s = 0;
    double compute_s = 0;
  };

  void wait_for_link(std::size_t host, std::size_t holder, double seconds) {
    legs_.back().transfer_s += seconds;
    times_.link_s[host] += seconds;
    times_.arrival_s[holder] += seconds;
  }

  void go_to(std::size_t host, std::size_t holder, double bytes, bool is_detour) {
    const std::size_t from = legs_.back().host;
    if (host == from) return;
    const auto& hosts = cluster_.hosts;
    legs_.push_back({host, !hosts[from].device.empty() && !hosts[host].device.empty()});
    for (const std::size_t end : {from, host})
      wait_for_link(end, holder,
                    hosts[end].link.seconds(bytes, static_cast<double>(pass_.micro_batches_)));
    if (is_detour) wait_for_link(from, holder, pass_.interruption_s(from));
  }

  void compute(std::size_t holder, int layer, double seconds) {
    const LayerCurves& curves =
        cluster_.hosts[holder].layers.at(placement_.settings.flash_attention)[layer];
    const std::vector<double>& variation =
        pass_.workload_.tokens > 1 ? curves.prefill_variation : curves.variation;
    if (period_ && !variation.empty()) seconds *= variation[*period_ % variation.size()];
    legs_.back().compute_s += seconds;
    times_.compute_s[holder] += seconds;
  }

  void pass_layer(std::size_t holder, int index) {
    const std::size_t host = pass_.computing(holder, index, false, company_);
    go_to(host, holder, pass_.hidden_bytes(index, false), false);
    if (index <= cluster_.last_block && !has_mask_[host]) {
      has_mask_[host] = true;
      wait_for_link(host, holder, cluster_.hosts[host].link.seconds(pass_.mask_bytes_, 0));
    }
    compute(holder, index, pass_.dense_s(holder, index, company_));
    const Layer& layer = cluster_.layers[index];
    if (layer.expert_bytes == 0 || index > cluster_.last_block) return;
    // Each token enters once, and leaves once from each of its experts.
    double bytes = pass_.hidden_bytes(index, true);
    for (std::size_t i = layer.first_tensor; i < layer.end_tensor; ++i) {
      const std::size_t own = placement_.experts[i];
      go_to(pass_.computing(own, index, true, company_), own, bytes, true);
      compute(
          own, index,
          pass_.experts_s(own, index, company_) * cluster_.experts[i].bytes / layer.expert_bytes);
      bytes = pass_.hidden_bytes(index, true) * layer.used_experts;
    }
    go_to(host, holder, bytes, true);
  }

  const Pass& pass_;
  const Cluster& cluster_;
  const Placement& placement_;
  Period period_;
  Company company_;
  std::vector<bool> has_mask_;
  std::vector<Leg> legs_{Leg{}};
  RelayTimes times_;
};

RelayTimes Pass::through(const Placement& placement, Period period) const {
  return Walk(*this, placement, period).finish();
}

// Memory

Corrections::Kind Corrections::kind_of(const Cluster& cluster, const Placement& placement) {
  const RunSettings& settings = placement.settings;
  const bool uses_cpu = holds_more_than_embedding(placement);
  return {settings.flash_attention, settings.micro_batch, uses_cpu, uses_cpu && settings.lends,
          overlaps(cluster, placement)};
}

void Corrections::learn(const Cluster& cluster, const Placement& placement,
                        const Memories& estimated, const Memories& found, bool only_adds) {
  std::map<std::size_t, HostMemory>& added = added_[kind_of(cluster, placement)];
  for (const Stage& stage : placement.stages) {
    const std::size_t host = stage.type;
    const double buffer_bytes = found[host].buffer_bytes - estimated[host].buffer_bytes;
    const HostMemory more{
        .buffer_bytes = buffer_bytes,
        .other_bytes = found[host].bytes() - estimated[host].bytes() - buffer_bytes};
    if (!only_adds || !added.contains(host) || more.bytes() > added[host].bytes())
      added[host] = more;
  }
}

void Corrections::apply(const Cluster& cluster, const Placement& placement,
                        Memories& estimated) const {
  for (const auto& [host, bytes] : margin_bytes_) estimated[host].other_bytes += bytes;
  const auto found = added_.empty() ? added_.end() : added_.find(kind_of(cluster, placement));
  if (found == added_.end()) return;
  for (const Stage& stage : placement.stages) {
    const auto more = found->second.find(stage.type);
    if (more == found->second.end()) continue;
    HostMemory& own = estimated[stage.type];
    own.buffer_bytes = std::max(own.buffer_bytes + more->second.buffer_bytes, 0.0);
    own.other_bytes += more->second.other_bytes;
  }
}

void Corrections::widen_margins(const Cluster& cluster, const Placement& placement,
                                const Memories& found) {
  constexpr double least_bytes = 1 << 20;
  for (const Stage& stage : placement.stages) {
    const Host& host = cluster.hosts[stage.type];
    if (found[stage.type].bytes() + host.runtime_bytes >= host.memory_bytes)
      margin_bytes_[stage.type] = std::max(2 * margin_bytes_[stage.type], least_bytes);
  }
}

MemoryModel::MemoryModel(const Cluster& cluster, const RunSettings& settings,
                         const Generation& generation)
    : cluster_(cluster),
      settings_(settings),
      generation_(generation),
      tokens_(static_cast<double>(std::min<std::int64_t>(
          settings.micro_batch, in_whole_steps(generation.context) * generation.users))),
      buffer_bytes_(cluster.hosts.size()) {
  for (const LayerCurves& layer : cluster.hosts[0].layers.at(settings.flash_attention)) {
    const Curves& own = layer.whole;
    cache_bytes_.push_back(
        Curves{{}, own.kv_bytes_per_token, own.kv_window, own.state_bytes, settings.micro_batch}
            .cache_bytes(generation.users, generation.context));
  }
}

// A buffer grows in step with the tokens that go through at once.
double MemoryModel::buffer_bytes(std::size_t host, int layer) const {
  std::vector<double>& own = buffer_bytes_[host];
  if (own.empty()) {
    const std::int64_t context = in_whole_steps(generation_.context);
    const auto profiled =
        static_cast<double>(std::min<std::int64_t>(cluster_.settings.micro_batch, context));
    for (const LayerCurves& curves : cluster_.hosts[host].layers.at(settings_.flash_attention))
      own.push_back(curves.whole.at(Workload::decode(1, context)).peak_bytes * tokens_ / profiled);
  }
  return own[layer];
}

Memories MemoryModel::estimate(const Placement& placement) const {
  Memories all(cluster_.hosts.size());
  const std::size_t lender = Company(cluster_, placement.stages, settings_).lender;
  double copied_bytes = 0;  // The lender has room for the most that one layer has copied in.
  const auto hold = [&](std::size_t host, int layer, double bytes, double in_use_bytes) {
    all[host].weights_bytes += bytes;
    all[host].buffer_bytes = std::max(all[host].buffer_bytes, buffer_bytes(host, layer));
    if (host != 0 || lender == 0 || layer == 0 || tokens_ < llama_lent_tokens) return;
    copied_bytes = std::max(copied_bytes, in_use_bytes);
    all[lender].buffer_bytes = std::max(all[lender].buffer_bytes, buffer_bytes(lender, layer));
  };
  for (const Stage& stage : placement.stages) {
    for (int layer = stage.layers.first - 1; layer < stage.layers.last; ++layer) {
      const double bytes = cluster_.layers[layer].dense_bytes;
      hold(stage.type, layer, bytes, bytes + cache_bytes_[layer]);
      all[stage.type].cache_bytes += cache_bytes_[layer];
    }
  }
  for (std::size_t i = 0; i < cluster_.experts.size(); ++i) {
    const ExpertTensor& tensor = cluster_.experts[i];
    hold(placement.experts[i], tensor.layer, tensor.bytes,
         cluster_.layers[tensor.layer].expert_bytes);
  }
  all[lender].buffer_bytes += copied_bytes;
  if (placement.stages.size() == 1) all[0].weights_bytes -= cluster_.tied_bytes;
  all[0].other_bytes = cluster_.logits_bytes * generation_.users;
  if (!overlaps(cluster_, placement)) return all;
  constexpr double copies = 4;
  const double input_bytes =
      tokens_ * (sizeof(float) * static_cast<double>(in_whole_steps(generation_.context)) +
                 2 * cluster_.hidden_bytes);
  for (const Stage& stage : placement.stages) all[stage.type].buffer_bytes += copies * input_bytes;
  return all;
}

double lacking_bytes(const Cluster& cluster, const Placement& placement, const Memories& memories) {
  constexpr double unmeasured_bytes = 1e15;
  double lacking = 0;
  for (const Stage& stage : placement.stages) {
    const Host& host = cluster.hosts[stage.type];
    const double beyond = memories[stage.type].bytes() + host.runtime_bytes - host.memory_bytes;
    if (beyond >= 0) lacking += beyond + 1;
    for (int layer = stage.layers.first - 1; layer < stage.layers.last; ++layer)
      lacking += host.is_measured[layer] ? 0 : unmeasured_bytes;
  }
  for (std::size_t i = 0; i < cluster.experts.size(); ++i) {
    if (!cluster.hosts[placement.experts[i]].is_measured[cluster.experts[i].layer])
      lacking += unmeasured_bytes;
  }
  return lacking;
}

}  // namespace shardprof::llama
