#include "orchestrator/trace/pass_operators.hpp"

#include <algorithm>

#include "orchestrator/trace/hot_paths.hpp"
#include "orchestrator/trace/nesting.hpp"

namespace shardprof {
namespace {

struct Call {
  const OpEvent* event = nullptr;
  CallTotals totals;
  std::uint64_t flops = 0;

  double weight_ns() const { return totals.self_ns + totals.self_device_ns; }
};

/// In the order in which they nest.
std::vector<Call> calls_of(const std::vector<OpEvent>& events) {
  std::map<std::uint64_t, std::int64_t> kernels_ns;
  for (const OpEvent& event : events) {
    if (event.on_device && event.link != 0) kernels_ns[event.link] += event.duration_ns;
  }
  std::map<std::string, std::uint32_t> names;
  std::vector<Span> spans;
  for (std::size_t i = 0; i < events.size(); ++i) {
    const OpEvent& event = events[i];
    if (event.on_device) continue;
    spans.push_back({.start_ns = event.start_ns,
                     .duration_ns = event.duration_ns,
                     .device_ns = kernels_ns[event.link],
                     .number = i,
                     .name = names.emplace(event.name, names.size()).first->second,
                     .track = static_cast<std::uint32_t>(event.thread)});
  }
  std::ranges::sort(spans, {}, &Span::order);
  std::vector<CallTotals> totals(events.size());
  Nesting nesting([&](const Span& span, const CallTotals& own) { totals[span.number] = own; });
  for (const Span& span : spans) nesting.add(span);
  nesting.finish();
  std::vector<Call> calls;
  calls.reserve(spans.size());
  for (const Span& span : spans) calls.push_back({&events[span.number], totals[span.number]});
  return calls;
}

/// An operator's FLOPs count once, whatever it calls. Those of a convolution go to the kernel that
/// it picks, as that is where its time is.
void assign_flops(std::vector<Call>& calls) {
  for (auto call = calls.begin(); call != calls.end();) {
    const OpEvent& outer = *call->event;
    auto end = call + 1;
    while (outer.flops > 0 && end != calls.end() && end->event->thread == outer.thread &&
           end->event->start_ns < outer.start_ns + outer.duration_ns) {
      ++end;
    }
    const bool delegates = outer.name == "aten::_convolution";
    (delegates ? std::ranges::max_element(call, end, {}, &Call::weight_ns) : call)->flops =
        outer.flops;
    call = end;
  }
}

Operator total_of(const std::vector<const Call*>& calls) {
  CallTotals totals;
  Operator op{.name = calls.front()->event->name};
  std::map<std::pair<std::string, std::vector<Shape>>, double> uses;
  for (const Call* call : calls) {
    totals += call->totals;
    op.flops += call->flops;
    uses[{call->event->module, call->event->input_shapes}] += call->weight_ns();
  }
  std::tie(op.module, op.input_shapes) =
      std::ranges::max_element(uses, {}, [](const auto& use) { return use.second; })->first;
  op.kind = classify_operator(op.name, op.module);
  op.calls = totals.calls;
  op.self_s = totals.self_ns / 1e9;
  op.total_s = totals.total_ns / 1e9;
  op.device_s = totals.self_device_ns / 1e9;
  return op;
}

}  // namespace

Operators summarise_operators(const std::vector<OpEvent>& events, std::size_t count) {
  std::vector<Call> calls = calls_of(events);
  assign_flops(calls);
  const bool on_device = std::ranges::any_of(events, &OpEvent::on_device);
  Operators operators;
  std::map<std::string, double> kinds_ns;
  std::map<std::string, std::vector<const Call*>> by_name;
  for (const Call& call : calls) {
    by_name[call.event->name].push_back(&call);
    operators.flops += call.flops;
    kinds_ns[classify_operator(call.event->name, call.event->module)] +=
        on_device ? call.totals.self_device_ns : call.totals.self_ns;
  }
  for (const auto& [kind, ns] : kinds_ns) operators.seconds_by_kind[kind] = ns / 1e9;
  for (const auto& [name, of_name] : by_name) operators.top.push_back(total_of(of_name));
  std::ranges::stable_sort(operators.top, std::greater(), &Operator::cost);
  operators.count = operators.top.size();
  operators.top.resize(std::min(count, operators.top.size()));
  return operators;
}

}  // namespace shardprof
