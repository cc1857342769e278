// What a server's replicas do with requests that arrive: their latencies, and the highest rate.
#pragma once

#include <memory>

#include "orchestrator/base/json.hpp"
#include "orchestrator/plan/server/batching.hpp"

namespace shardprof {

/// A request's time per token is its mean, from its first token to its last.
struct Latencies {
  double ttft_p50_s = 0;
  double ttft_p99_s = 0;
  double tpot_p50_s = 0;
  double tpot_p99_s = 0;

  static Latencies of(const std::vector<Request>& requests, const std::vector<Answer>& answers);
  Json values() const;
};

/// From the first arrival to the last token.
double duration_of(const std::vector<Request>& requests, const std::vector<Answer>& answers);

struct Load {
  Server server;
  std::shared_ptr<const RequestList> list;
  int replicas = 1;  // They take the requests in turn.
  // These limit the 99th percentiles.
  std::optional<double> most_ttft_s;
  std::optional<double> most_tpot_s;
  /// It leaves out the later requests of a long list, which is enough to rank plans.
  bool is_rough = false;

  /// Returns so many of the requests that one replica gets at that rate for all.
  std::vector<Request> arriving(double rate, std::size_t count) const;
  /// Returns so many of them, one right after another.
  std::vector<Request> burst(std::size_t count) const;

  Latencies at(double rate) const;
  bool is_within(const Latencies& latencies) const;
  /// Returns the requests a second that are answered when there are always more waiting.
  double kept_up() const;
  /// Returns the highest rate up to that one which keeps within the limits. It may be 0.
  double highest_below(double kept_up_rate) const;
};

}  // namespace shardprof
