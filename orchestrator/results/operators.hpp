// Totals by operator, from the calls that a profiler has recorded.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "orchestrator/results/results.hpp"

namespace shardprof {

// Classes of operators, and what to do about each.

/// By the operator's or kernel's name. The module tells the products of an unfused attention, and
/// the indexing of an expert router, from others.
std::string classify_operator(const std::string& name, const std::string& module = "");

struct HotPath {
  std::string kind;
  std::string title;
  std::string advice;
  double seconds = 0;
  double share = 0;
};

/// The classes that took any time, the longest first. There is no advice to use a type that is no
/// narrower than the weights' `dtype`, which may be empty.
std::vector<HotPath> find_hot_paths(const std::map<std::string, double>& seconds_by_kind,
                                    const std::string& dtype);

// Works out self times from calls that nest, by the rules of PyTorch's `key_averages`.

struct TimedCall {
  std::int64_t start_ns = 0;
  std::int64_t duration_ns = 0;
  std::int64_t device_ns = 0;  // of the kernels that it launches itself
  std::uint64_t link = 0;      // which it shares with those; 0 for none
  std::uint64_t number = 0;    // in the order of recording
  std::uint32_t name = 0;
  std::uint32_t track = 0;  // its thread

  /// Callers come before what they call.
  auto order() const { return std::tuple(track, start_ns, -duration_ns, number); }
};

/// What a call adds to its operator's totals.
struct CallTotals {
  /// 0 for one that only hands over to another of its name, as an overload does. The two count as
  /// one call, with the outer one's time.
  std::uint64_t calls = 0;
  double self_ns = 0;
  double total_ns = 0;
  double self_device_ns = 0;
  double device_ns = 0;

  CallTotals& operator+=(const CallTotals& other);
};

class Nesting {
 public:
  explicit Nesting(std::function<void(const TimedCall&, const CallTotals&)> report)
      : report_(std::move(report)) {}

  /// They must come in their `order`.
  void add(const TimedCall& span);
  void finish();

 private:
  struct Open {
    TimedCall span;
    std::uint64_t children = 0;
    double children_ns = 0;
    double children_device_ns = 0;
    bool has_namesake = false;
  };

  void close_innermost();

  std::function<void(const TimedCall&, const CallTotals&)> report_;
  std::vector<Open> open_;
};

/// Totals by operator for one pass's events, with the `count` that take longest themselves.
Operators summarise_operators(const std::vector<OpEvent>& events, std::size_t count);

// The operators of all the layers together.

struct PlacedOperator {
  Operator op;
  /// The one in which it takes longest, whose module and shapes `op` has.
  int slowest_layer = 0;
};

struct ModelOperators {
  int layers = 0;           // that have operators
  bool is_partial = false;  // some list only their top ones
  std::map<std::string, double> seconds_by_kind;
  std::vector<PlacedOperator> ranked;  // as far as the rows list them
};

constexpr const char* partial_operators_note =
    "An operator counts only in the layers where it is among the top ones; the classes count all.";

ModelOperators sum_operators(const Results& results);

}  // namespace shardprof
