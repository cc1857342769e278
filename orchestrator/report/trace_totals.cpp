#include "orchestrator/report/trace_totals.hpp"

#include <algorithm>
#include <fcntl.h>
#include <fmt/format.h>
#include <queue>
#include <span>
#include <unordered_map>

#include "common/error.hpp"
#include "common/limits.hpp"
#include "common/os.hpp"
#include "common/text.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/report/chrome_reader.hpp"
#include "orchestrator/report/insight_view.hpp"

namespace shardprof {
namespace {

// Sorts any number of spans in bounded memory, by way of a temporary file.

Error file_error() {
  return os_error("cannot use a temporary file; set TMPDIR to a folder with room for the events");
}

UniqueFd nameless_file() {
  const std::string folder = variable("TMPDIR");
  std::string path = fs::path(folder.empty() ? "/tmp" : folder) / "shardprof-XXXXXX";
  UniqueFd file(::mkostemp(path.data(), O_CLOEXEC));
  if (!file) throw file_error();
  ::unlink(path.c_str());
  return file;
}

/// With `pread` or `pwrite`.
template <typename Transfer>
void transfer_all(Transfer transfer, int fd, std::span<TimedCall> spans, std::size_t first) {
  auto offset = static_cast<off_t>(first * sizeof(TimedCall));
  for (auto rest = std::as_writable_bytes(spans); !rest.empty();) {
    const ssize_t count = transfer(fd, rest.data(), rest.size(), offset);
    if (count <= 0) throw file_error();
    offset += count;
    rest = rest.subspan(static_cast<std::size_t>(count));
  }
}

class CallSorter {
 public:
  using Less = bool (*)(const TimedCall&, const TimedCall&);

  explicit CallSorter(Less less, std::size_t most_in_memory = 1'000'000)
      : less_(less), most_in_memory_(most_in_memory) {}

  void add(const TimedCall& span) {
    if (spans_.size() == most_in_memory_) spill();
    spans_.reserve(most_in_memory_);  // growing would hold it twice
    spans_.push_back(span);
  }

  /// Gives all of them to `take`, in order. It can be called once.
  void drain(const std::function<void(const TimedCall&)>& take) {
    if (runs_.empty()) {
      std::ranges::sort(spans_, less_);
      std::ranges::for_each(std::exchange(spans_, {}), take);
      return;
    }
    spill();
    spans_ = std::vector<TimedCall>();
    const auto later = [&](const Run* a, const Run* b) {
      return less_(b->read.back(), a->read.back());
    };
    std::priority_queue<Run*, std::vector<Run*>, decltype(later)> heads(later);
    for (Run& run : runs_) {
      if (refill(run)) heads.push(&run);
    }
    while (!heads.empty()) {
      Run* run = heads.top();
      heads.pop();
      take(run->read.back());
      run->read.pop_back();
      if (refill(*run)) heads.push(run);
    }
    file_.reset();
  }

 private:
  /// A sorted part of the file, counted in spans.
  struct Run {
    std::size_t next = 0;
    std::size_t end = 0;
    std::vector<TimedCall> read;  // backwards
  };

  void spill() {
    if (!file_) file_ = nameless_file();
    std::ranges::sort(spans_, less_);
    const std::size_t first = runs_.empty() ? 0 : runs_.back().end;
    transfer_all(::pwrite, file_.get(), spans_, first);
    runs_.push_back({first, first + spans_.size()});
    spans_.clear();
  }

  /// False once the run is used up.
  bool refill(Run& run) const {
    constexpr std::size_t most_read = 2048;
    if (!run.read.empty()) return true;
    run.read.resize(std::min(most_read, run.end - run.next));
    transfer_all(::pread, file_.get(), run.read, run.next);
    run.next += run.read.size();
    std::ranges::reverse(run.read);
    return !run.read.empty();
  }

  Less less_;
  std::size_t most_in_memory_;
  std::vector<TimedCall> spans_;
  UniqueFd file_;
  std::vector<Run> runs_;
};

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
bool by_link(const TimedCall& a, const TimedCall& b) {
  return std::tuple(a.link, a.track != device_track, a.number) <
         std::tuple(b.link, b.track != device_track, b.number);
}

bool by_order(const TimedCall& a, const TimedCall& b) { return a.order() < b.order(); }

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
    TimedCall span{.start_ns = *event.start_ns,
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
    Nesting nesting([&](const TimedCall& span, const CallTotals& call) {
      totals_.operators[span.name].totals += call;
    });
    ordered_.drain([&](const TimedCall& span) { nesting.add(span); });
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

  void keep(const TimedCall& span) {
    (span.link != 0 || span.track == device_track ? linked_ : ordered_).add(span);
  }

  void give_kernels_to_operators() {
    std::uint64_t link = 0;
    std::map<std::uint32_t, double> waiting_ns;  // by kernel, of that link
    const auto give_up = [&] {
      for (const auto& [name, ns] : std::exchange(waiting_ns, {})) unclaimed_ns_[name] += ns;
    };
    linked_.drain([&](TimedCall span) {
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
  CallSorter linked_{by_link};
  CallSorter ordered_{by_order};
  std::map<std::uint32_t, std::vector<std::pair<TimedCall, bool>>>
      open_;                                      // and whether each counts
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

namespace {

std::string time_cell(double ns) { return ns > 0 ? format_seconds(ns / 1e9) : ""; }

Json hot_paths_json(const std::map<std::string, double>& seconds_by_kind) {
  Json paths = Json::array();
  for (const HotPath& path : find_hot_paths(seconds_by_kind, "")) {
    paths.push_back({{"class", path.kind}, {"time_us", path.seconds * 1e6}, {"share", path.share}});
  }
  return paths;
}

}  // namespace

std::string trace_table(const TraceTotals& totals, std::size_t most_operators, const Style& style) {
  constexpr std::size_t longest_name = 70;  // a kernel's has all its template arguments
  Table table({{"operator"},
               {"calls", Look::number},
               {"self CPU", Look::number},
               {"total CPU", Look::number},
               {"self device", Look::number, Table::unless_empty},
               {"total device", Look::number, Table::unless_empty}});
  const std::size_t shown = std::min(most_operators, totals.operators.size());
  for (const auto& [name, is_kernel, op] : std::span(totals.operators).first(shown)) {
    table.add({name.size() > longest_name ? fmt::format("{:.{}}...", name, longest_name) : name,
               std::to_string(op.calls), time_cell(op.self_ns), time_cell(op.total_ns),
               time_cell(op.self_device_ns), time_cell(op.device_ns)});
  }
  const auto is_quantised = [](const TracedOperator& op) {
    return op.name.starts_with("quantized::");
  };
  const std::string dtype =
      std::ranges::any_of(totals.operators, is_quantised) ? "torch.qint8" : "";
  std::vector<std::string> parts{
      table.render_unless_empty(style),
      hot_paths_table("hot paths, CPU", totals.cpu_seconds_by_kind, dtype, style),
      hot_paths_table("hot paths, device", totals.device_seconds_by_kind, dtype, style)};
  if (shown < totals.operators.size()) {
    parts[0] += fmt::format("and {} more; --top lists them\n", totals.operators.size() - shown);
  }
  std::erase(parts, "");
  return join(parts, "\n");
}

std::string trace_json(const TraceTotals& totals) {
  Json operators = Json::array();
  for (const auto& [name, is_kernel, op] : totals.operators) {
    operators.push_back({{"name", name},
                         {"class", classify_operator(name)},
                         {"kernel", is_kernel},
                         {"calls", op.calls},
                         {"cpu_time_us", op.total_ns / 1e3},
                         {"self_cpu_time_us", op.self_ns / 1e3},
                         {"device_time_us", op.device_ns / 1e3},
                         {"self_device_time_us", op.self_device_ns / 1e3}});
  }
  return json_text({{"ops", std::move(operators)},
                    {"hot_paths", hot_paths_json(totals.cpu_seconds_by_kind)},
                    {"device_hot_paths", hot_paths_json(totals.device_seconds_by_kind)}});
}

}  // namespace shardprof
