#include "orchestrator/fleet/types.hpp"

#include <cmath>
#include <fmt/format.h>

#include "common/hasher.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof::fleet {
namespace {

/// "intel-xeon-gold-6248" of "Intel(R) Xeon(R) Gold 6248 CPU @ 2.50GHz".
std::string slug(const std::string& product) {
  constexpr std::size_t most_words = 4;
  static const std::set<std::string> fillers{"", "r", "tm", "cpu", "processor"};
  std::string text = lower_case(product.substr(0, product.find('@')));
  std::ranges::replace_if(text, [](unsigned char c) { return std::isalnum(c) == 0; }, ' ');
  std::vector<std::string> words = split(text, ' ');
  std::erase_if(words, [](const std::string& word) { return fillers.contains(word); });
  words.resize(std::min(words.size(), most_words));
  return words.empty() ? "host" : join(words, "-");
}

/// Of two hosts that have been timed. Where that was in the same rounds, one must have been the
/// slower in each.
bool are_unlike(const HostRecord& a, const HostRecord& b) {
  const auto& [fast, slow] = *a.common_s < *b.common_s ? std::tie(a, b) : std::tie(b, a);
  for (std::size_t i = 0; i < std::min(a.rounds_s.size(), b.rounds_s.size()); ++i) {
    if (slow.rounds_s[i] <= fast.rounds_s[i]) return false;
  }
  return differ_in_speed(*a.common_s, *b.common_s);
}

/// The host of its kind, among those with a type, that it should join; null if there is none. A
/// type goes by its fastest host, so that it cannot creep.
const HostRecord* match_for(const HostRecord& host, const std::vector<HostRecord>& hosts) {
  std::map<std::string, const HostRecord*> fastest;
  for (const HostRecord& other : hosts) {
    if (other.kind != host.kind || other.type.empty()) continue;
    const HostRecord*& known = fastest[other.type];
    if (known == nullptr || !known->common_s ||
        (other.common_s && other.common_s < known->common_s)) {
      known = &other;
    }
  }
  const HostRecord* best = nullptr;
  double least_gap_s = std::numeric_limits<double>::infinity();
  for (const auto& [type, other] : fastest) {
    const bool are_timed = host.common_s && other->common_s;
    if (are_timed ? are_unlike(host, *other) : type != host.kind) continue;
    const double gap_s = are_timed ? std::abs(*host.common_s - *other->common_s)
                                   : std::numeric_limits<double>::max();
    if (gap_s < least_gap_s) std::tie(best, least_gap_s) = std::pair(other, gap_s);
  }
  return best;
}

/// The fastest of its kind if the host is clearly slower, else null.
const HostRecord* better_than(const HostRecord& host, const std::vector<HostRecord>& hosts) {
  const HostRecord* fastest = &host;
  for (const HostRecord& other : hosts) {
    if (other.kind == host.kind && other.common_s && other.common_s < fastest->common_s)
      fastest = &other;
  }
  return fastest != &host && are_unlike(host, *fastest) ? fastest : nullptr;
}

/// Each keeps its best time, as noise only adds. One on which a layer fails gets none.
void time_common_layers(const std::map<int, rpc::Measure>& requests,
                        const std::multiset<int>& layers, std::vector<HostRecord>& hosts,
                        Leader& leader) {
  std::map<int, std::map<LayerRange, double>> times_s;
  const auto receive = [&](int rank, const RowUpdates& updates) {
    for (const RowUpdates::Measured& one : updates.rows) {
      if (one.row.complete) times_s[rank][one.range] = one.row.in_stage_s();
    }
  };
  leader.ask(requests, Leader::Order::for_timing, {receive});
  for (const auto& [rank, by_layer] : times_s) {
    if (by_layer.size() < std::set(layers.begin(), layers.end()).size()) continue;
    double total_s = 0;
    for (const int layer : layers) total_s += by_layer.at({layer, layer});
    hosts[rank].rounds_s.push_back(total_s);
    hosts[rank].common_s = std::min(total_s, hosts[rank].common_s.value_or(total_s));
  }
}

/// The layers to time for those: where only a few of a class are measured, the first of it.
std::multiset<int> layers_for(const LayerRange& range, const LayerClasses& classes) {
  std::multiset<int> layers;
  for (int layer = range.first; layer <= range.last; ++layer)
    layers.insert(classes.empty() ? layer : classes.at(layer));
  return layers;
}

/// A host that is absent matters only for the rows that it has left in a faster one's file.
void warn_if_slow(const HostRecord& host, bool is_present, const std::vector<HostRecord>& hosts,
                  Console& console) {
  const HostRecord* fastest = better_than(host, hosts);
  if (fastest == nullptr || (!is_present && host.type != fastest->type)) return;
  console.warning(
      fmt::format("{} takes {:.0f}% longer than {} for the same layers, {}", host.name,
                  100 * (*host.common_s / *fastest->common_s - 1), fastest->name,
                  host.type == fastest->type
                      ? "yet shares its type, so the times of " + host.type +
                            " hold for neither; give it another --type"
                      : "so it is not of its type. If it was only busy, run again with --force"));
}

}  // namespace

std::string kind_of(const rpc::Description& host) {
  constexpr std::size_t digits = 6;
  Hasher hasher;
  const System& system = host.system;
  // Folders keep the names, so these and their order must stay as they are.
  for (const std::string& text :
       {system.cpu.text(), system.architecture.text(), system.cores.text(),
        system.cpu_capability.text(), system.cpu_governor.text(), system.accelerator.text(),
        system.libtorch.text(), system.blas.text()})
    hasher.add(text);
  if (system.llama_cpp) hasher.add(system.llama_cpp.text());
  // Equal hosts differ by what their firmware and kernels keep.
  for (const auto& bytes :
       {system.memory_bytes.quantity(), system.accelerator_memory_bytes.quantity()}) {
    hasher.add(bytes ? std::to_string(std::lround(*bytes / 0x1p30)) : "");
  }
  const std::string threads = host.settings.threads.text();
  yaml::Node environment = host.settings.environment.node;
  environment.erase("CUDA_VISIBLE_DEVICES");  // which only says which of them
  for (const std::string& setting :
       {threads, device_kind(host.settings.device.text()), host.settings.cpu_quota.text(),
        std::to_string(parse_cpus(host.settings.cpus.value_or("0")).size()),
        yaml::one_line(environment)}) {
    hasher.add(setting);
  }
  const std::string label = host.accelerator ? slug(host.accelerator->name)
                                             : slug(host.system.cpu.text()) + "-" + threads + "t";
  return label + "-" + hasher.hex().substr(0, digits);
}

bool differ_in_speed(double a_s, double b_s) {
  // Less is what one host varies by from one minute to the next.
  constexpr double least_ratio = 1.2;
  constexpr double least_gap_s = 0.0005;
  const auto [fast_s, slow_s] = std::minmax(a_s, b_s);
  return slow_s > least_ratio * fast_s && slow_s - fast_s > least_gap_s;
}

void assign_types(std::vector<HostRecord>& hosts) {
  std::vector<HostRecord*> undecided;
  for (HostRecord& host : hosts) {
    if (host.is_given) host.type = host.kind;
    if (host.type.empty()) undecided.push_back(&host);
  }
  std::ranges::stable_sort(undecided, {}, [](const HostRecord* host) {
    return std::pair(!host->common_s, host->common_s);
  });
  for (HostRecord* host : undecided) {
    if (const HostRecord* match = match_for(*host, hosts)) {
      host->type = match->type;
    } else {
      const bool is_taken = std::ranges::count(hosts, host->kind, &HostRecord::type) > 0;
      host->type = is_taken ? host->kind + "-" + host->name : host->kind;
    }
  }
}

LayerRange common_layers(int layers) {
  // A transformer block's sublayers, away from embeddings and heads.
  const int count = std::min(layers, 4);
  const int first = (layers - count) / 2 + 1;
  return {first, first + count - 1};
}

std::vector<std::size_t> deal(const std::vector<double>& costs, std::size_t takers) {
  std::vector<double> loads(takers);
  std::vector<std::size_t> dealt;
  for (const double cost : costs) {
    const auto least = std::ranges::min_element(loads);
    *least += cost;
    dealt.push_back(least - loads.begin());
  }
  return dealt;
}

void settle_types(std::vector<HostRecord>& hosts, Supplier& supplier, Leader& leader,
                  Console& console) {
  // Of two equal hosts, one is the slower in all of them once in 64 times.
  constexpr int most_rounds = 7;
  const std::multiset<int> common =
      layers_for(common_layers(supplier.model().size()), supplier.classes());
  const std::set<int> timed(common.begin(), common.end());
  rpc::Measure request{.rule = {.warmup_passes = 3, .max_time_s = 0.5, .sample_cap = 15},
                       .is_trial = true};
  for (const int layer : timed) request.tasks.push_back({layer});
  std::map<int, rpc::Measure> untimed;
  // A lone host is timed too, for those that join its folder later.
  for (const int rank : leader.all_ranks()) {
    if (!hosts[rank].common_s) untimed[rank] = request;
  }
  if (!untimed.empty()) {
    supplier.supply(untimed);
    const auto named = [](const LayerRange& range) { return to_string(range); };
    console.note(fmt::format("timing {} on {}, to compare hosts by",
                             join(runs_of(timed), ", ", named),
                             counted(std::ssize(untimed), "host")));
  }
  // A host must be slow every time, and all of its kind get as many tries as it does.
  for (int round = 0; round < most_rounds && !untimed.empty(); ++round) {
    time_common_layers(untimed, common, hosts, leader);
    std::set<std::string> uneven;
    for (const HostRecord& host : hosts) {
      if (better_than(host, hosts) != nullptr) uneven.insert(host.kind);
    }
    std::erase_if(untimed,
                  [&](const auto& one) { return !uneven.contains(hosts[one.first].kind); });
  }
  assign_types(hosts);
  for (std::size_t i = 0; i < hosts.size(); ++i)
    warn_if_slow(hosts[i], i < leader.hosts().size(), hosts, console);
}

}  // namespace shardprof::fleet
