#include "orchestrator/plan/server/load.hpp"

#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

/// Enough for a 99th percentile, and for the start and the end of a run to count for little.
std::size_t count_for(const Load& load) {
  constexpr std::size_t rough = 400;
  constexpr std::size_t usual = 2000;
  constexpr std::size_t most = 20'000;
  const std::size_t least = std::max<std::size_t>(
      load.is_rough ? rough : usual, (load.is_rough ? 8UL : 20UL) * load.server.sequences);
  return std::max(least,
                  load.is_rough ? 0 : std::min(load.list->requests.size() / load.replicas, most));
}

}  // namespace

Latencies Latencies::of(const std::vector<Request>& requests, const std::vector<Answer>& answers) {
  std::vector<double> ttft_s;
  std::vector<double> tpot_s;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const auto& [first_s, last_s] = answers[i];
    ttft_s.push_back(first_s);
    if (requests[i].gen > 1) tpot_s.push_back((last_s - first_s) / (requests[i].gen - 1));
  }
  const Summary first = summarise(std::move(ttft_s));
  const Summary token = summarise(std::move(tpot_s));
  return {first.p50, first.p99, token.p50, token.p99};
}

Json Latencies::values() const {
  return {{"ttft_p50_s", ttft_p50_s},
          {"ttft_p99_s", ttft_p99_s},
          {"tpot_p50_s", tpot_p50_s},
          {"tpot_p99_s", tpot_p99_s}};
}

double duration_of(const std::vector<Request>& requests, const std::vector<Answer>& answers) {
  double end_s = 0;
  for (std::size_t i = 0; i < requests.size(); ++i)
    end_s = std::max(end_s, requests[i].arrival_s + answers[i].last_s);
  return end_s - requests.front().arrival_s;
}

std::vector<Request> Load::arriving(double rate, std::size_t count) const {
  std::vector<Request> all = list->arriving(rate, count * replicas);
  for (std::size_t i = 0; i < count; ++i) all[i] = all[i * replicas];
  all.resize(count);
  return all;
}

std::vector<Request> Load::burst(std::size_t count) const {
  // No two requests ever arrive at one moment, and so the first has a batch to itself.
  constexpr double gap_s = 1e-6;
  const std::vector<Request>& listed = list->requests;
  const std::size_t step = std::max<std::size_t>(listed.size() / count, 1);
  std::vector<Request> all;
  all.reserve(count);
  for (std::size_t i = 0; i < count; ++i)
    all.emplace_back(listed[i * step % listed.size()]).arrival_s = gap_s * static_cast<double>(i);
  return all;
}

Latencies Load::at(double rate) const {
  const std::vector<Request> requests = arriving(rate, count_for(*this));
  return Latencies::of(requests, serve(server, requests));
}

bool Load::is_within(const Latencies& latencies) const {
  return latencies.ttft_p99_s <= most_ttft_s.value_or(latencies.ttft_p99_s) &&
         latencies.tpot_p99_s <= most_tpot_s.value_or(latencies.tpot_p99_s);
}

double Load::kept_up() const {
  const std::vector<Request> requests = burst(count_for(*this));
  return replicas * static_cast<double>(requests.size()) /
         duration_of(requests, serve(server, requests));
}

double Load::highest_below(double kept_up_rate) const {
  constexpr double least_share = 1e-3;
  if ((!most_ttft_s && !most_tpot_s) || is_within(at(kept_up_rate))) return kept_up_rate;
  double low = least_share * kept_up_rate;
  if (!is_within(at(low))) return 0;
  for (double high = kept_up_rate; high > (is_rough ? 1.03 : 1.005) * low;) {
    const double middle = std::sqrt(low * high);
    (is_within(at(middle)) ? low : high) = middle;
  }
  return low;
}

}  // namespace shardprof
