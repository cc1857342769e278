// One struct of options and one `run` per command. `run` returns the exit status, or throws.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "orchestrator/convert/pipeedge_files.hpp"
#include "orchestrator/model/model_source.hpp"
#include "orchestrator/scenario/cluster.hpp"
#include "orchestrator/scenario/from_pipeedge.hpp"
#include "orchestrator/sweep/job.hpp"
#include "orchestrator/sweep/row_extras.hpp"
#include "orchestrator/sweep/stopping.hpp"
#include "orchestrator/system/cpus.hpp"
#include "orchestrator/terminal/console.hpp"

namespace shardprof {

struct ExportCommand {
  ExportOptions options;
  std::string output;
  std::string text;  // a file of sentences to tokenise
};

struct SplitCommand {
  std::string model;
  std::string folder;
  SplitOptions options;
  bool list = false;
  std::vector<std::string> libraries;
};

constexpr const char* default_results = "profiler_results.yml";
constexpr double default_timeout_s = 1800;

struct ProfileCommand {
  std::string results = default_results;
  std::string model_name;
  ModelSource source;
  Inputs inputs;  // of the first layer profiled
  std::vector<std::string> libraries;
  int layer_start = 1;
  std::optional<int> layer_end;
  Modes modes{.individual = true};
  std::string device = "cpu";
  std::optional<int> threads;
  std::optional<Cpus> cpus;
  std::vector<int> batch_sizes;  // empty: the model's or the inputs' own, else the default
  StoppingRule rule;
  std::vector<std::pair<std::string, std::string>> labels;
  std::optional<std::uint64_t> memory_budget_bytes;
  std::optional<std::uint64_t> device_budget_bytes;
  double timeout_s = default_timeout_s;
  Spawn spawn = Spawn::fork;
  bool force = false;
  Extras extras;
  bool timeline = false;
  std::string trace;
};

/// What one rank of `fleet` or `verify` is told about itself.
struct RankOptions {
  std::string host;
  std::string machine;
  bool keep_binding = false;
};

struct FleetCommand {
  std::string folder;
  ProfileCommand profile;
  RankOptions rank;
  std::string type;                          // of this rank
  std::map<std::string, std::string> types;  // by host
};

struct ShowCommand {
  std::string results;
  std::string format = "table";
  bool operators = false;
  bool memory = false;
  std::string html;
  std::string plan;           // a file, or ...
  std::optional<int> stages;  // ... the best on so many equal hosts
};

struct CompareCommand {
  std::string before;
  std::string after;
  std::optional<double> fail_over;  // a share
  std::string format = "table";
};

struct TraceCommand {
  std::string trace;
  int top = 25;
  std::string format = "table";
};

struct MergeCommand {
  std::vector<std::string> parts;
  std::string output;
};

struct ConvertCommand {
  enum class Target { models, device_types, pipedream };

  Target target = Target::models;
  std::string results = default_results;
  std::string output;
  bool overwrite = false;
  DeviceType type;
};

struct PlanOptions {
  std::vector<std::string> results;
  std::string cluster;
  std::optional<int> stages;  // at most
  Resources resources;        // of hosts whose type does not state its own
  QueueDepths queues;
  std::string cuts_for;  // a format, whose consumer may allow only some cuts
  PipeEdgeQuestion pipeedge;

  bool reads_pipeedge_files() const { return results.empty() && cluster.empty(); }
};

struct PlanCommand {
  PlanOptions options;
  std::string format;
};

struct VerifyCommand {
  PlanOptions options;
  std::vector<LayerRange> partition;  // in place of the best plan
  std::optional<fs::path> model;
  std::string inputs_file;
  std::vector<std::string> libraries;
  std::vector<std::string> devices;  // by stage
  std::optional<Cpus> cpus;
  std::optional<int> microbatches;
  bool oversubscribe = false;
  double timeout_s = default_timeout_s;
  std::string format = "table";
  RankOptions rank;
};

struct DoctorCommand {
  std::string device;  // one that must work
  bool selftest = false;
  std::vector<std::string> libraries;
  std::string format = "table";
};

struct CacheCommand {
  bool clear = false;
  std::string matching;
};

struct VersionCommand {};

/// Help, or the reference.
struct PrintCommand {
  std::string text;
};

using Command =
    std::variant<PrintCommand, ExportCommand, SplitCommand, ProfileCommand, ShowCommand,
                 MergeCommand, ConvertCommand, PlanCommand, VerifyCommand, CompareCommand,
                 TraceCommand, CacheCommand, FleetCommand, DoctorCommand, VersionCommand>;

int run(const ExportCommand& command, Console& console);
int run(const SplitCommand& command, Console& console);
int run(const ProfileCommand& command, Console& console);
int run(const ShowCommand& command, Console& console);
int run(const MergeCommand& command, Console& console);
int run(const ConvertCommand& command, Console& console);
int run(const PlanCommand& command, Console& console);
int run(const VerifyCommand& command, Console& console);
int run(const CompareCommand& command, Console& console);
int run(const TraceCommand& command, Console& console);
int run(const CacheCommand& command, Console& console);
int run(const DoctorCommand& command, Console& console);
int run(const VersionCommand& command, Console& console);

inline int run(const PrintCommand& command, Console& /*console*/) {
  print_result(command.text);
  return 0;
}

}  // namespace shardprof
