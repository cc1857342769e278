#include "orchestrator/plan/server/load.hpp"

#include <random>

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

/// Returns the lengths of one request from each stretch of that many. A fixed stride could fall in
/// step with a pattern in the list.
std::vector<Request> one_in(std::size_t step, const std::vector<Request>& listed,
                            std::size_t count) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): plans must be repeatable
  std::vector<Request> all(count);
  for (std::size_t i = 0; i < count; ++i)
    all[i] = listed[(i * step + random() % step) % listed.size()];
  return all;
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
  const std::vector<Request> of_all = list->arriving(rate, count * replicas);
  std::vector<Request> all = one_in(replicas, of_all, count);
  for (std::size_t i = 0; i < count; ++i) all[i].arrival_s = of_all[i * replicas].arrival_s;
  return all;
}

std::vector<Request> Load::burst(std::size_t count) const {
  // No two requests ever arrive at one moment, and so the first has a batch to itself.
  constexpr double gap_s = 1e-6;
  const std::vector<Request>& listed = list->requests;
  std::vector<Request> all = one_in(std::max<std::size_t>(listed.size() / count, 1), listed, count);
  for (std::size_t i = 0; i < count; ++i) all[i].arrival_s = gap_s * static_cast<double>(i);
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
  const auto answered = [&](const std::vector<Request>& requests) {
    return static_cast<double>(requests.size()) / duration_of(requests, serve(server, requests));
  };
  RequestList all{burst(count_for(*this))};
  const double in_step = answered(all.requests);
  // The requests of a burst stay in step. Those that come one by one put their prompts among the
  // others' tokens, which leaves stages waiting.
  constexpr double overload = 1.25;
  return replicas *
         std::min(in_step, answered(all.arriving(overload * in_step, all.requests.size())));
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
