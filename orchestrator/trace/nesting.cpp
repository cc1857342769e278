#include "orchestrator/trace/nesting.hpp"

#include <algorithm>

#include "common/error.hpp"
#include "common/limits.hpp"

namespace shardprof {
namespace {

bool holds(const Span& outer, const Span& inner) {
  const std::int64_t end = outer.start_ns + outer.duration_ns;
  return outer.track == inner.track && inner.start_ns < end &&
         inner.start_ns + inner.duration_ns <= end;
}

}  // namespace

CallTotals& CallTotals::operator+=(const CallTotals& other) {
  calls += other.calls;
  self_ns += other.self_ns;
  total_ns += other.total_ns;
  self_device_ns += other.self_device_ns;
  device_ns += other.device_ns;
  return *this;
}

void Nesting::add(const Span& span) {
  while (!open_.empty() && !holds(open_.back().span, span)) close_innermost();
  if (open_.size() == limits::trace_depth) {
    throw Error("calls nest deeper than the limit of " + std::to_string(limits::trace_depth));
  }
  open_.push_back({span});
}

void Nesting::finish() {
  while (!open_.empty()) close_innermost();
}

void Nesting::close_innermost() {
  const Open call = open_.back();
  open_.pop_back();
  const auto duration_ns = static_cast<double>(call.span.duration_ns);
  const auto own_device_ns = static_cast<double>(call.span.device_ns);
  CallTotals totals{.calls = 1,
                    .self_ns = std::max(0.0, duration_ns - call.children_ns),
                    .total_ns = duration_ns,
                    .self_device_ns = own_device_ns,
                    .device_ns = own_device_ns + call.children_device_ns};
  if (!open_.empty()) {
    Open& caller = open_.back();
    ++caller.children;
    caller.children_ns += duration_ns;
    caller.children_device_ns += totals.device_ns;
    caller.has_namesake = caller.span.name == call.span.name;
  }
  if (call.children == 1 && call.has_namesake) {
    totals.calls = 0;
    totals.total_ns -= call.children_ns;
    totals.device_ns -= call.children_device_ns;
  }
  report_(call.span, totals);
}

}  // namespace shardprof
