#include "orchestrator/watch/chrome_writer.hpp"

#include <fmt/format.h>

#include <map>

#include "orchestrator/io/json.hpp"

namespace shardprof {
namespace {

constexpr std::size_t counters_process = 1;

/// Holds the events as text, which takes a fraction of the memory.
class Writer {
 public:
  explicit Writer(std::int64_t start_ns) : start_ns_(start_ns) {}

  void add_counters(const Timeline& timeline) {
    name_process(counters_process, "machine");
    for (const Moment& at : timeline) {
      const auto count = [&](const char* name, const char* unit, double value) {
        add({{"ph", "C"},
             {"name", name},
             {"pid", counters_process},
             {"tid", 0},
             {"ts", at.time_s * 1e6},
             {"args", {{unit, value}}}});
      };
      count("CPU", "busy", at.busy_cpus);
      count("worker memory", "MB", at.process_bytes / 1e6);
      count("system memory", "MB", at.system_bytes / 1e6);
      if (at.gpu_percent) count("GPU", "percent", *at.gpu_percent);
      if (at.gpu_bytes) count("GPU memory", "MB", *at.gpu_bytes / 1e6);
    }
  }

  void add_track(const SweepLog::Track& track, std::size_t process) {
    name_process(process, fmt::format("{} (worker {})", to_string(track.layers), track.pid));
    name_thread(process, ++threads_, "phases");
    for (const auto& [name, start_ns, end_ns] : track.phases) {
      add(span("shardprof_phase", name, process, threads_, start_ns, end_ns - start_ns));
    }
    std::map<std::pair<bool, std::uint64_t>, std::size_t> threads;
    std::map<std::uint64_t, std::uint64_t> links;  // each worker has counted its own from 1
    for (const OpEvent& event : track.events) {
      const auto [thread, is_new] =
          threads.try_emplace({event.on_device, event.thread}, threads_ + 1);
      if (is_new) name_thread(process, ++threads_, event.on_device ? "device" : "operators");
      Json entry = span(event.on_device ? "kernel" : "cpu_op", event.name, process, thread->second,
                        event.start_ns, event.duration_ns);
      entry["args"] = {{"Input Dims", event.input_shapes}, {"module", event.module}};
      if (event.flops > 0) entry["args"]["flops"] = event.flops;
      if (event.link != 0)
        entry["args"]["External id"] = links.try_emplace(event.link, ++links_).first->second;
      add(entry);
    }
  }

  std::string text() && {
    return "{\"displayTimeUnit\": \"ms\", \"traceEvents\": [\n" + events_ + "\n]}\n";
  }

 private:
  void add(const Json& event) {
    if (!events_.empty()) events_ += ",\n";
    events_ += event.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  void describe(const char* what, std::size_t process, std::size_t thread, const Json& arguments) {
    add({{"ph", "M"}, {"name", what}, {"pid", process}, {"tid", thread}, {"args", arguments}});
  }
  void name_process(std::size_t process, const std::string& name) {
    describe("process_name", process, 0, {{"name", name}});
    describe("process_sort_index", process, 0, {{"sort_index", process}});
  }
  void name_thread(std::size_t process, std::size_t thread, const char* name) {
    describe("thread_name", process, thread, {{"name", name}});
  }

  Json span(const char* category, const std::string& name, std::size_t process, std::size_t thread,
            std::int64_t start_ns, std::int64_t duration_ns) const {
    return {{"ph", "X"},
            {"cat", category},
            {"name", name},
            {"pid", process},
            {"tid", thread},
            {"ts", static_cast<double>(start_ns - start_ns_) / 1e3},
            {"dur", static_cast<double>(duration_ns) / 1e3}};
  }

  std::int64_t start_ns_;
  std::string events_;
  std::size_t threads_ = 1'000'000;  // viewers want them distinct, also from the processes
  std::uint64_t links_ = 0;
};

}  // namespace

std::string chrome_trace(const SweepLog& log, const Timeline& timeline) {
  Writer writer(log.start_ns());
  writer.add_counters(timeline);
  std::size_t process = counters_process;
  for (const SweepLog::Track& track : log.tracks()) writer.add_track(track, ++process);
  return std::move(writer).text();
}

}  // namespace shardprof
