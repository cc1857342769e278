// What rank 0 and the ranks say to each other.
//
// Rank 0 sends a request and waits for its `Reply`, or for `Failed`. While a rank works on one it
// may send `Measured` and `Alive`. All ranks run one release, so messages carry no version. As with
// a worker's messages, any aggregate can be a message: add it to `RankMessage`.
#pragma once

#include <chrono>
#include <functional>
#include <vector>

#include "common/messages.hpp"
#include "orchestrator/fleet/world.hpp"
#include "orchestrator/pipeline/transport.hpp"
#include "orchestrator/profile/job.hpp"
#include "orchestrator/profile/stopping.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof::fleet::rpc {

using msg::Done;
using msg::Failed;

/// The last to every rank.
struct Leave {
  int status = 0;
  bool together = true;  // no rank is at work, so MPI can be ended in good order
};

struct Alive {};

/// From --type HOST=NAME.
struct GivenType {
  std::string host;
  std::string type;
};

struct Introduction {
  std::string hostname;
  std::string name;  // from --host
  std::string type;  // from --type
  std::vector<GivenType> types;
  std::string machine;  // which ranks that share hardware have in common
  std::string cpu;
  Cpus cpus;
  std::uint64_t available_bytes = 0;
};

struct Introduce {
  using Reply = Introduction;
};

/// What the rank is to call itself in its messages.
struct Name {
  using Reply = Done;
  std::string host;
};

// Sharing the model

struct FileEntry {
  std::string name;
  std::string sha256;
  std::uint64_t bytes = 0;                        // as it would be sent
  std::map<std::string, std::string> checkpoint;  // the files that it refers to, and their digests
};

struct MissingFiles {
  std::vector<std::string> names;
};

/// All that the rank is to have, which is only what it will run.
struct ModelFiles {
  using Reply = MissingFiles;
  std::string model_name;
  std::string model_hash;
  /// Where rank 0 has the files, and so where the rank may have them too.
  std::string folder;
  bool is_in_cache = false;  // `folder` is relative to that
  std::vector<FileEntry> files;
  Manifest manifest;
  int batch_size = 0;
  std::optional<Generation> generation;
  std::optional<Training> training;
  bool is_trusted = false;  // See `LayerFolder`.
};

/// Of a file that the rank lacks. They come in order. One that refers to a checkpoint comes with
/// its weights in it.
struct FileChunk {
  using Reply = Done;
  std::string name;
  std::string sha256;  // of all that was sent; only the last has it
  Bytes bytes;
};

/// A bundle on its way between hosts.
struct Values {
  BundleLayout layout;
  Bytes bytes;

  static Values of(const Bundle& bundle);
  Bundle published() const;
};

struct LayerInputs {
  using Reply = Done;
  int layer = 1;
  Values values;
};

// Profiling

/// As a results file has them.
struct Description {
  System system;
  Settings settings;
  RuntimeCosts runtime;
  std::optional<msg::AcceleratorInfo> accelerator;
  Budget budget;
};

struct Describe {
  using Reply = Description;
};

struct LinkFigures {
  double bytes_per_s = 0;
  double latency_s = 0;
  double least_latency_s = 0;       // by the quickest round trip
  std::vector<HandOver> hand_over;  // the CPU time that this end spends
};

/// To both ends at once. Only the one that leads has the link's speed.
struct ProbeLink {
  using Reply = LinkFigures;
  int peer = 0;
  bool leads = false;
  bool shares_cpu = false;  // with the peer
};

struct Task {
  int layer = 0;
  Samples samples;  // so far
  std::vector<Series> others;
};

struct Measure {
  using Reply = Done;
  std::vector<Task> tasks;
  StoppingRule rule;
  bool is_distinct = false;  // the layers stand for others too
  bool is_trial = false;     // the rows are not kept, so what is wrong with them goes unsaid
  /// The rank shares rank 0's machine, so it waits for `Done` after each `Measured`, while that
  /// saves.
  bool waits = false;
  int sharers = 1;  // the ranks of its machine that measure at once, and share its memory
};

struct Collectives {
  std::vector<CollectiveTimes> by_size;
};

struct TimeCollectives {
  using Reply = Collectives;
  int degree = 0;
  std::uint64_t largest_bytes = 0;
};

struct Measured {
  RowUpdates updates;
};

// Running a pipeline

struct TakenDevice {
  std::string name;  // as that rank numbers its devices
  std::string uuid;  // empty if it has none
};

struct LoadStage {
  using Reply = TakenDevice;
  PlacedStage stage;
  int pipeline = 0;  // a host can hold a stage of each of several
};

/// A rank's end of a queue.
struct QueueEnd {
  msg::Connect own;
  int other_rank = 0;
  int lane = 0;  // It tells apart the queues that lead from one rank to the same other.
};

struct RunStage {
  using Reply = msg::StreamedStages;
  msg::Stream stream;
  std::vector<QueueEnd> queues;
  int pipeline = 0;
};

struct TimeReference {
  using Reply = msg::Seconds;
  int pipeline = 0;
};

struct Chained {
  std::optional<Values> values;
  std::string difference;
};

/// To each stage in turn, for its part of the unsplit chain.
struct CheckOutputs {
  using Reply = Chained;
  std::optional<Values> values;
  msg::Tokens tokens;
  int pipeline = 0;
};

using RankMessage = std::variant<Done, Failed, Leave, Alive, Introduce, Introduction, Name,
                                 ModelFiles, MissingFiles, FileChunk, LayerInputs, Describe,
                                 Description, ProbeLink, LinkFigures, Measure, Measured, LoadStage,
                                 TakenDevice, Chained, RunStage, msg::StreamedStages, CheckOutputs,
                                 TimeReference, msg::Seconds, TimeCollectives, Collectives>;

}  // namespace shardprof::fleet::rpc

namespace shardprof::fleet {
using rpc::RankMessage;
}

namespace shardprof::fleet {

/// Sleeps between two looks at MPI: the longer nothing has happened, the longer. So a wait takes
/// next to no CPU time, and ends late by a small share of its length.
class Backoff {
 public:
  using Seconds = std::chrono::duration<double>;

  /// The longest sleeps: where a network's buffers may be filling or draining, and elsewhere.
  static constexpr Seconds brief{0.001};
  static constexpr Seconds idle{0.02};

  /// Returns early if one of the descriptors can be read. Throws `Interrupted`.
  void rest(Seconds longest, const std::vector<int>& fds = {});
  /// Something has happened.
  void reset() { idle_since_ = Clock::now(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point idle_since_ = Clock::now();
  Clock::time_point last_look_ = idle_since_;
  bool has_slept_ = false;
};

/// Waits without spinning. Throws `Interrupted`.
void wait_for(Transfer transfer);

/// Whatever has arrived with that tag, if anything has.
std::optional<std::pair<int, Buffer>> take(const World& world, int from, Tag tag);

Transfer post(const World& world, int to, const RankMessage& message);
/// With its sender.
std::optional<std::pair<int, RankMessage>> take_message(const World& world, int from);

/// All ranks call it first. On rank 0 it throws unless they run one release.
void check_versions(const World& world);

/// Rank 0 has given up, so the request under way is of no more use. It is no `Error`, so that
/// nothing takes it for a fault of this rank.
struct Cancelled : std::exception {};

/// How a rank keeps in touch with rank 0 while it works on a request. Each may throw `Cancelled`.
struct LeaderHooks {
  /// Several times a second, whatever is being timed.
  std::function<void()> poll = [] {};
  /// While nothing is.
  std::function<void()> pause = [] {};
  std::function<void(RowUpdates updates, bool waits)> tell;
};

}  // namespace shardprof::fleet
