// What rank 0 and the ranks say to each other.
//
// Rank 0 sends a request and waits for its `Reply`, or for `Failed`. While a rank works on one it
// may send `Gathered` and `Alive`. All ranks run one release, so letters carry no version. As with
// a worker's messages, any aggregate can be a letter: add it to `Letter`.
#pragma once

#include "common/messages.hpp"
#include "orchestrator/results/news.hpp"
#include "orchestrator/sweep/stopping.hpp"
#include "orchestrator/verify/stages.hpp"

namespace shardprof::fleet::letter {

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
};

struct Lacking {
  std::vector<std::string> names;
};

struct Offer {
  using Reply = Lacking;
  std::string model_name;
  std::string model_hash;
  /// Where rank 0 has the files, and so where the rank may have them too.
  std::string folder;
  bool is_in_cache = false;  // `folder` is relative to that
  std::vector<FileEntry> files;
};

/// Of a file that the rank lacks. They come in order.
struct Piece {
  using Reply = Done;
  std::string name;
  bool is_last = false;
  Bytes bytes;
};

/// After the last file.
struct ModelInputs {
  using Reply = Done;
  int batch_size = 0;
  BundleLayout layout;
  Bytes bytes;
};

// Profiling

/// As a results file has them.
struct Description {
  yaml::Node system;
  yaml::Node settings;
  yaml::Node runtime;
  std::optional<msg::AcceleratorInfo> accelerator;
};

struct Describe {
  using Reply = Description;
};

struct LinkFigures {
  double bytes_per_s = 0;
  double latency_s = 0;
  double least_latency_s = 0;  // by the quickest round trip
};

/// To both ends at once. The one that leads has the figures.
struct ProbeLink {
  using Reply = LinkFigures;
  int peer = 0;
  bool leads = false;
  bool shares_cpu = false;  // with the peer
};

struct Task {
  int layer = 0;
  Samples samples;  // so far
};

struct Measure {
  using Reply = Done;
  std::vector<Task> tasks;
  StoppingRule rule;
  bool is_trial = false;  // the rows are not kept, so what is wrong with them goes unsaid
  /// The rank shares rank 0's machine, so it waits for `Done` after each `Gathered`, while that
  /// saves.
  bool waits = false;
};

struct Gathered {
  News news;
};

// Running a pipeline

struct TakenDevice {
  std::string name;  // as that rank numbers its devices
  std::string uuid;  // empty if it has none
};

struct LoadStage {
  using Reply = TakenDevice;
  PlacedStage stage;
  std::vector<std::string> libraries;
};

struct RunStage {
  using Reply = msg::Streamed;
  msg::Stream stream;
  std::optional<int> before;  // the neighbours' ranks
  std::optional<int> after;
};

struct CheckOutputs {
  using Reply = msg::Text;
  std::vector<PlacedStage> stages;
  msg::Rounding rounding = msg::Rounding::alike;
};

using Letter =
    std::variant<Done, Failed, Leave, Alive, Introduce, Introduction, Name, Offer, Lacking, Piece,
                 ModelInputs, Describe, Description, ProbeLink, LinkFigures, Measure, Gathered,
                 LoadStage, TakenDevice, msg::Text, RunStage, msg::Streamed, CheckOutputs>;

}  // namespace shardprof::fleet::letter

namespace shardprof::fleet {
using letter::Letter;
}
