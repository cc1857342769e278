#include "orchestrator/trace/trace_totals.hpp"

#include <algorithm>
#include <unordered_map>

#include "common/error.hpp"
#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/trace/chrome_reader.hpp"
#include "orchestrator/trace/hot_paths.hpp"
#include "orchestrator/trace/nesting.hpp"
#include "orchestrator/trace/span_sorter.hpp"

namespace shardprof {
namespace {

enum class Role { op, runtime_call, kernel, ignored };

Role role_of(const std::string& category) {
  static const std::unordered_map<std::string, Role> roles{{"kernel", Role::kernel},
                                                           {"gpu_memcpy", Role::kernel},
                                                           {"gpu_memset", Role::kernel},
                                                           {"memcpy", Role::kernel},
                                                           {"memset", Role::kernel},
                                                           {"cuda_runtime", Role::runtime_call},
                                                           {"cuda_driver", Role::runtime_call},
                                                           {"runtime", Role::runtime_call},
                                                           // These only enclose or repeat others.
                                                           {"trace", Role::ignored},
                                                           {"python_function", Role::ignored},
                                                           {"gpu_user_annotation", Role::ignored},
                                                           {"cuda_sync", Role::ignored},
                                                           {"shardprof_phase", Role::ignored}};
  const auto found = roles.find(lower_case(category));
  return found != roles.end() ? found->second : Role::op;
}

/// Numbers texts, within a limit on memory.
class Numbering {
 public:
  /// Empty for a new one past the limit.
  std::optional<std::uint32_t> of(const std::string& text) {
    constexpr std::size_t bytes_per_entry = 250;  // with the totals that go with it
    if (const auto found = numbers_.find(text); found != numbers_.end()) return found->second;
    bytes_ += 2 * text.size() + bytes_per_entry;
    if (bytes_ > limits::trace_name_bytes) return std::nullopt;
    return numbers_.emplace(text, numbers_.size()).first->second;
  }

 private:
  std::unordered_map<std::string, std::uint32_t> numbers_;
  std::size_t bytes_ = 0;
};

constexpr std::uint32_t device_track = std::numeric_limits<std::uint32_t>::max();

/// Kernels come just before the operator that launches them.
bool by_link(const Span& a, const Span& b) {
  return std::tuple(a.link, a.track != device_track, a.number) <
         std::tuple(b.link, b.track != device_track, b.number);
}

bool by_order(const Span& a, const Span& b) { return a.order() < b.order(); }

class Totaller {
 public:
  Totaller() { number_of("(other names)", false); }

  void add(const ChromeEvent& event) {
    if (event.phase != "X" && event.phase != "B" && event.phase != "E") return;
    if (!event.start_ns || (event.phase == "X" && event.duration_ns.value_or(-1) < 0)) {
      ++untimed_;
      return;
    }
    const std::optional<std::uint32_t> track = tracks_.of(event.process + '\n' + event.thread);
    if (!track) throw Error("it has more threads than the limit");
    if (event.phase == "E") {
      close(*track, *event.start_ns);
      return;
    }
    const Role role = role_of(event.category);
    Span span{.start_ns = *event.start_ns,
              .duration_ns = event.duration_ns.value_or(0),
              .link = role == Role::runtime_call ? 0 : event.external_id,
              .number = spans_++,
              .track = role == Role::kernel ? device_track : *track};
    const bool counts = role != Role::ignored;
    if (counts) span.name = number_of(event.name, role == Role::kernel);
    if (event.phase == "X") {
      if (counts) keep(span);
    } else if (++open_count_ > limits::trace_depth) {
      throw Error("more events are open at once than the limit");
    } else {
      open_[*track].emplace_back(span, counts);
    }
  }

  TraceTotals finish() && {
    give_kernels_to_operators();
    Nesting nesting([&](const Span& span, const CallTotals& call) {
      totals_.operators[span.name].totals += call;
    });
    ordered_.drain([&](const Span& span) { nesting.add(span); });
    nesting.finish();
    sum_by_kind();
    warn(untimed_, "event", "with no valid time");
    warn(unopened_, "end", "with no beginning");
    warn(open_count_, "event", "that never ended");
    if (totals_.operators[0].totals.calls > 0) {
      totals_.warnings.emplace_back(
          "there are too many distinct names, so the later ones count as one");
    }
    std::erase_if(totals_.operators, [](const TracedOperator& op) { return op.totals.calls == 0; });
    std::ranges::stable_sort(totals_.operators, std::greater(), [](const TracedOperator& op) {
      return op.totals.self_ns + op.totals.self_device_ns;
    });
    return std::move(totals_);
  }

 private:
  std::uint32_t number_of(const std::string& name, bool is_kernel) {
    const std::string shown = name.starts_with("ProfilerStep#") ? "ProfilerStep*" : name;
    const std::uint32_t number = names_.of((is_kernel ? "k" : "o") + shown).value_or(0);
    if (number == totals_.operators.size()) totals_.operators.push_back({shown, is_kernel});
    return number;
  }

  void close(std::uint32_t track, std::int64_t end_ns) {
    auto& open = open_[track];
    if (open.empty() || end_ns < open.back().first.start_ns) {
      ++unopened_;
      return;
    }
    auto [span, counts] = open.back();
    open.pop_back();
    --open_count_;
    span.duration_ns = end_ns - span.start_ns;
    if (counts) keep(span);
  }

  void keep(const Span& span) {
    (span.link != 0 || span.track == device_track ? linked_ : ordered_).add(span);
  }

  void give_kernels_to_operators() {
    std::uint64_t link = 0;
    std::map<std::uint32_t, double> waiting_ns;  // by kernel, of that link
    const auto give_up = [&] {
      for (const auto& [name, ns] : std::exchange(waiting_ns, {})) unclaimed_ns_[name] += ns;
    };
    linked_.drain([&](Span span) {
      if (std::exchange(link, span.link) != span.link) give_up();
      if (span.track == device_track) {
        const auto ns = static_cast<double>(span.duration_ns);
        totals_.operators[span.name].totals += {.calls = 1, .self_device_ns = ns, .device_ns = ns};
        waiting_ns[span.name] += ns;
        return;
      }
      double device_ns = 0;
      for (const auto& [name, ns] : std::exchange(waiting_ns, {})) device_ns += ns;
      span.device_ns = static_cast<std::int64_t>(std::min(device_ns, 4e18));
      ordered_.add(span);
    });
    give_up();
  }

  void sum_by_kind() {
    for (std::uint32_t name = 0; name < totals_.operators.size(); ++name) {
      const TracedOperator& op = totals_.operators[name];
      const std::string kind = classify_operator(op.name);
      totals_.cpu_seconds_by_kind[kind] += op.totals.self_ns / 1e9;
      totals_.device_seconds_by_kind[kind] +=
          (op.is_kernel ? unclaimed_ns_[name] : op.totals.self_device_ns) / 1e9;
    }
  }

  void warn(std::uint64_t count, const std::string& noun, const std::string& which) {
    if (count == 0) return;
    totals_.warnings.push_back("left out " + counted(static_cast<std::int64_t>(count), noun) + " " +
                               which);
  }

  TraceTotals totals_;
  Numbering names_;
  Numbering tracks_;
  SpanSorter linked_{by_link};
  SpanSorter ordered_{by_order};
  std::map<std::uint32_t, std::vector<std::pair<Span, bool>>> open_;  // and whether each counts
  std::map<std::uint32_t, double> unclaimed_ns_;  // of kernels whose operator is not in the trace
  std::uint64_t spans_ = 0;
  std::uint64_t open_count_ = 0;
  std::uint64_t untimed_ = 0;
  std::uint64_t unopened_ = 0;
};

}  // namespace

TraceTotals total_trace(const fs::path& path) {
  try {
    Totaller totaller;
    read_chrome_trace(path, [&](const ChromeEvent& event) { totaller.add(event); });
    return std::move(totaller).finish();
  } catch (const Error& error) {
    throw Error(path.string() + ": " + error.what());
  }
}

}  // namespace shardprof
