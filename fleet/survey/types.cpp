#include "fleet/survey/types.hpp"

#include <fmt/format.h>

#include <cmath>

#include "common/hasher.hpp"
#include "orchestrator/results/conflicts.hpp"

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
    if (are_timed ? differ_in_speed(*host.common_s, *other->common_s) : type != host.kind) continue;
    const double gap_s = are_timed ? std::abs(*host.common_s - *other->common_s)
                                   : std::numeric_limits<double>::max();
    if (gap_s < least_gap_s) std::tie(best, least_gap_s) = std::pair(other, gap_s);
  }
  return best;
}

}  // namespace

std::string kind_of(const letter::Description& host) {
  constexpr std::size_t digits = 6;
  Hasher hasher;
  for (const char* key : {"cpu", "architecture", "cores", "cpu_capability", "cpu_governor",
                          "accelerator", "libtorch", "blas"}) {
    hasher.add(host.system.text_or(key, ""));
  }
  // Equal hosts differ by what their firmware and kernels keep.
  for (const char* key : {"memory_bytes", "accelerator_memory_bytes"}) {
    const yaml::Node* bytes = host.system.find(key);
    hasher.add(bytes != nullptr ? std::to_string(std::lround(bytes->as_quantity() / 0x1p30)) : "");
  }
  const std::string threads = host.settings.text_or("threads", "");
  yaml::Node environment = host.settings.section("environment");
  environment.erase("CUDA_VISIBLE_DEVICES");  // which only says which of them
  for (const std::string& setting :
       {threads, device_kind(host.settings.text_or("device", "")),
        host.settings.text_or("cpu_quota", ""),
        std::to_string(parse_cpus(host.settings.text_or("cpus", "0")).size()),
        setting_text(environment)}) {
    hasher.add(setting);
  }
  const std::string label = host.accelerator
                                ? slug(host.accelerator->name)
                                : slug(host.system.text_or("cpu", "")) + "-" + threads + "t";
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

}  // namespace shardprof::fleet
