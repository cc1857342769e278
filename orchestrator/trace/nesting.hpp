// Works out self times from calls that nest, by the rules of PyTorch's `key_averages`.
#pragma once

#include <cstdint>
#include <functional>
#include <tuple>
#include <vector>

namespace shardprof {

struct Span {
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
  explicit Nesting(std::function<void(const Span&, const CallTotals&)> report)
      : report_(std::move(report)) {}

  /// They must come in their `order`.
  void add(const Span& span);
  void finish();

 private:
  struct Open {
    Span span;
    std::uint64_t children = 0;
    double children_ns = 0;
    double children_device_ns = 0;
    bool has_namesake = false;
  };

  void close_innermost();

  std::function<void(const Span&, const CallTotals&)> report_;
  std::vector<Open> open_;
};

}  // namespace shardprof
