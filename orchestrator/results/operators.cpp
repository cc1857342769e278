#include "orchestrator/results/operators.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <set>

#include "common/error.hpp"
#include "common/limits.hpp"
#include "common/text.hpp"

namespace shardprof {
namespace {

struct Kind {
  const char* key;
  const char* title;
  const char* parts;  // any of which may be anywhere in a name
  const char* names;  // without the namespace and outer underscores
  const char* advice;
  /// For after it, if a narrower type helps; {} stands for those types.
  const char* narrowing = "";
};

/// The first that matches counts.
constexpr Kind kinds[] = {
    {"attention", "attention", "attention attn flash fmha sdp", "",
     "Grows with the square of the sequence: shorten that, or use a fused kernel"},
    {"convolution", "convolution",
     "conv1d conv2d conv3d convolution conv_ _conv2 convolve winograd fprop dgrad wgrad", "",
     "Try channels-last memory, or folding the batch norms in", ", or {}"},
    {"matmul", "matrix products",
     "gemm gemv matmul linear_ _linear cutlass rnn_ lstm _gru gru_ _mm",
     "mm bmm mv dot addmm addbmm baddbmm addmv addmm_activation linear einsum tensordot gru",
     "Try a larger batch, or more threads", ", or {}"},
    {"scatter", "scatter and expert routing",
     "scatter index_add index_put index_copy topk sort moe",
     "nonzero one_hot bincount unique unique2",
     "Group the tokens by expert, so that there are few large calls"},
    {"embedding", "embedding and gather", "embedding gather index_select indexselect", "index take",
     "Bound by memory: narrow the table", ", or try {}"},
    {"normalisation", "normalisation", "norm softmax", "mean var std var_mean std_mean",
     "Fold batch norms into their convolutions, or use fused kernels"},
    {"copies", "copies", "copy memcpy memset",
     "to clone contiguous cat stack repeat roll pad constant_pad_nd fill zero",
     "Avoid changes of layout, type and device, and concatenation"},
    {"elementwise", "elementwise",
     "elementwise relu gelu silu sigmoid tanh clamp masked_fill hardswish",
     "add sub rsub mul div neg pow exp log sqrt rsqrt erf abs sin cos where elu mish softplus glu "
     "eq ne lt le gt ge maximum minimum reciprocal addcmul dropout threshold_backward",
     "Bound by memory: fuse chains of them, or use one built-in activation"},
    {"other", "other", "", "", "Pooling, views, allocation and the rest: look at the operators"},
};

bool has_part(const std::string& text, const char* parts) {
  return std::ranges::any_of(split(parts, ' '), [&](const std::string& part) {
    return !part.empty() && text.find(part) != std::string::npos;
  });
}

/// "add" of "aten::add_".
std::string bare_name(const std::string& name) {
  std::string bare = name.substr(name.rfind(':') + 1);
  bare.erase(bare.find_last_not_of('_') + 1);
  return bare.erase(0, bare.find_first_not_of('_'));
}

bool holds(const TimedCall& outer, const TimedCall& inner) {
  const std::int64_t end = outer.start_ns + outer.duration_ns;
  return outer.track == inner.track && inner.start_ns < end &&
         inner.start_ns + inner.duration_ns <= end;
}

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
  std::vector<TimedCall> spans;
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
  std::ranges::sort(spans, {}, &TimedCall::order);
  std::vector<CallTotals> totals(events.size());
  Nesting nesting([&](const TimedCall& span, const CallTotals& own) { totals[span.number] = own; });
  for (const TimedCall& span : spans) nesting.add(span);
  nesting.finish();
  std::vector<Call> calls;
  calls.reserve(spans.size());
  for (const TimedCall& span : spans) calls.push_back({&events[span.number], totals[span.number]});
  return calls;
}

/// The end of the calls that `call` makes, itself or through others.
template <typename Iterator>
Iterator end_of_callees(Iterator call, Iterator end) {
  const OpEvent& outer = *call->event;
  return std::find_if(call + 1, end, [&](const Call& later) {
    return later.event->thread != outer.thread ||
           later.event->start_ns >= outer.start_ns + outer.duration_ns;
  });
}

/// Products and custom operators for which, with all that they call, no FLOPs are known.
std::vector<std::string> find_uncounted(const std::vector<Call>& calls) {
  std::set<std::string> names;
  for (auto call = calls.begin(); call != calls.end();) {
    const std::string& name = call->event->name;
    const std::string kind = classify_operator(name);
    const bool is_custom = name.find("::") != std::string::npos && !name.starts_with("aten::") &&
                           !name.starts_with("prim::") && !name.starts_with("quantized::");
    const bool does_work =
        is_custom || kind == "matmul" || kind == "convolution" || kind == "attention";
    const auto end = end_of_callees(call, calls.end());
    const auto has_flops = [](const Call& one) { return one.event->flops > 0; };
    const bool is_uncounted = does_work && std::none_of(call, end, has_flops);
    if (is_uncounted) names.insert(name);
    call = is_uncounted || has_flops(*call) ? end : call + 1;
  }
  return {names.begin(), names.end()};
}

/// An operator's FLOPs count once, whatever it calls. Those of a convolution go to the kernel that
/// it picks, as that is where its time is.
void assign_flops(std::vector<Call>& calls) {
  for (auto call = calls.begin(); call != calls.end();) {
    const OpEvent& outer = *call->event;
    const auto end = outer.flops > 0 ? end_of_callees(call, calls.end()) : call + 1;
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

std::string classify_operator(const std::string& name, const std::string& module) {
  const std::string lower = lower_case(name);
  const std::string bare = bare_name(lower);
  const std::string path = lower_case(module);
  const bool multiplies_activations = bare == "bmm" || bare == "baddbmm" || bare == "softmax";
  if (multiplies_activations && has_part(path, "attn attention")) return "attention";
  if (bare.starts_with("upsample")) return "other";  // "bilinear" is no product
  for (const Kind& kind : kinds) {
    const bool is_named = !bare.empty() && std::ranges::count(split(kind.names, ' '), bare) > 0;
    if (!is_named && !has_part(lower, kind.parts)) continue;
    const bool routes = kind.key == std::string_view("embedding") && has_part(path, "expert moe");
    return routes ? "scatter" : kind.key;
  }
  return "other";
}

std::vector<HotPath> find_hot_paths(const std::map<std::string, double>& seconds_by_kind,
                                    const std::string& dtype) {
  const std::uint64_t width = dtype.empty() ? sizeof(float) : element_bytes(dtype);
  const char* narrower = width > 2 ? "bfloat16 or int8" : "int8";
  double total_s = 0;
  for (const auto& [key, seconds] : seconds_by_kind) total_s += seconds;
  std::vector<HotPath> paths;
  for (const auto& [key, seconds] : seconds_by_kind) {
    if (seconds <= 0) continue;
    HotPath& path = paths.emplace_back(HotPath{key, key, "", seconds, seconds / total_s});
    if (const Kind* kind = std::ranges::find(kinds, key, &Kind::key); kind != std::end(kinds)) {
      path.title = kind->title;
      path.advice = kind->advice;
      if (width > 1) path.advice += fmt::format(fmt::runtime(kind->narrowing), narrower);
    }
  }
  std::ranges::stable_sort(paths, std::greater(), &HotPath::seconds);
  return paths;
}

CallTotals& CallTotals::operator+=(const CallTotals& other) {
  calls += other.calls;
  self_ns += other.self_ns;
  total_ns += other.total_ns;
  self_device_ns += other.self_device_ns;
  device_ns += other.device_ns;
  return *this;
}

void Nesting::add(const TimedCall& span) {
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

Operators summarise_operators(const std::vector<OpEvent>& events, std::size_t count) {
  std::vector<Call> calls = calls_of(events);
  assign_flops(calls);
  const bool on_device = std::ranges::any_of(events, &OpEvent::on_device);
  Operators operators{.uncounted = find_uncounted(calls)};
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

ModelOperators sum_operators(const Results& results) {
  ModelOperators model;
  std::map<std::string, std::vector<std::pair<int, const Operator*>>> by_name;
  for (const auto& [range, row] : results.layer_rows) {
    const std::optional<Operators>& operators = row.insight.operators;
    if (!operators) continue;
    ++model.layers;
    model.is_partial |= operators->top.size() < operators->count;
    for (const auto& [kind, seconds] : operators->seconds_by_kind)
      model.seconds_by_kind[kind] += seconds;
    for (const Operator& op : operators->top) by_name[op.name].emplace_back(range.first, &op);
  }
  for (const auto& [name, uses] : by_name) {
    const auto slowest =
        std::ranges::max_element(uses, {}, [](const auto& use) { return use.second->cost(); });
    Operator sum = *slowest->second;
    for (const auto& [layer, op] : uses) {
      if (op == slowest->second) continue;
      sum.calls += op->calls;
      sum.self_s += op->self_s;
      sum.total_s += op->total_s;
      sum.device_s += op->device_s;
      sum.flops += op->flops;
    }
    model.ranked.push_back({sum, slowest->first});
  }
  std::ranges::stable_sort(model.ranked, std::greater(),
                           [](const PlacedOperator& placed) { return placed.op.cost(); });
  return model;
}

}  // namespace shardprof
