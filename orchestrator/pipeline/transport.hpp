// How the pipeline's driver reaches its stages, and what it asks of them wherever they run.
#pragma once

#include <memory>

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/pipeline/placement.hpp"
#include "orchestrator/plan/workloads/pipeline.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof {

/// A host's first stage, and its worker.
struct PlacedStage {
  LayerRange layers;
  Place place;
  std::size_t type = 0;  // of its host, in the plan
  std::vector<std::string> libraries;
  double resident_bytes = 0;              // It is predicted to take this much of its host's memory.
  std::optional<msg::LayerFile> emitted;  // which runs in place of the layers
  std::vector<LayerRange> later_stages;   // An interleaved schedule gives the host these too.
  int ranks = 1;                          // So many workers each run their share of the layers.
  std::vector<Place> other_ranks;         // These are their places, once the stage has its own.

  msg::LoadStage load_request(const ProfileSetup& setup) const;
};

/// Where stages run, and how microbatches get from one to the next. The driver calls these in
/// order, but may stream and time the reference several times. Each throws, naming the stage, if
/// one fails, dies or hangs.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual Transfers transfers() const = 0;
  /// For short questions about the model, on this host.
  virtual Spawner& spawner() = 0;
  /// Completes each stage's place, and says what the stages would be short of there.
  virtual std::vector<std::string> place(const Pipeline& pipeline,
                                         std::vector<PlacedStage>& stages) = 0;
  /// Whether those places share one machine's memory and caches.
  virtual bool is_one_machine() const = 0;
  /// The same as `place` for what only loading tells.
  virtual std::vector<std::string> load(const ProfileSetup& setup,
                                        std::vector<PlacedStage>& stages) = 0;
  /// How many queues lie between two stages.
  virtual int queues_per_link() const = 0;
  /// Returns what each stage has measured.
  virtual std::vector<msg::Streamed> stream(const msg::Stream& request) = 0;
  /// It is false if the stages load anew for every stream.
  virtual bool keeps_stages() const { return true; }
  /// Returns each host's time for `msg::TimeReference`. They take turns, as in a profile.
  virtual std::vector<double> time_reference() = 0;
  /// How the outputs differ from the unsplit chain's; empty if they do not. `tokens` are those that
  /// were generated, if any. It ends the stages, and in training does no more.
  virtual std::string check_outputs(const msg::Tokens& tokens) = 0;
};

/// Gives each pipeline its own.
using NewTransport = std::function<std::unique_ptr<Transport>()>;

/// "stage 2 (layers 3-7)", for stages counted from 0.
std::string stage_name(std::size_t stage, const LayerRange& layers);

/// Returns how many passes each host makes.
std::uint64_t passes_in(const msg::Stream& stream);
/// Returns the request as that host of so many gets it.
msg::Stream stream_for(msg::Stream stream, std::size_t stage, std::size_t stages);
/// In generation the last of several stages sends to the first. In training gradients come back,
/// and the hosts that hold a tied weight all send to each other. Stage i is on host i % `hosts`.
std::set<msg::Queue> queues_of(const msg::Stream& stream, std::size_t hosts);
/// Takes each host's reply. It throws if one was cut off.
std::vector<msg::Streamed> by_stage(const std::vector<msg::StreamedStages>& hosts);

/// Has a stage's workers, one for each of its ranks, run the layers of those stages one at a time.
/// `request` has the values and the tokens. `segment` is that of its values, and then that of the
/// reply's.
msg::Chained run_unsplit_chain(const std::vector<Worker*>& ranks, const LayerFolder& model,
                               const std::vector<PlacedStage>& stages, const msg::Stream& stream,
                               msg::CheckOutputs request, UniqueFd& segment);

/// Tells how long a count has stood still. Time spent suspended does not count.
class StallTimer {
 public:
  double seconds_at(std::uint64_t count);

 private:
  std::uint64_t count_ = 0;
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
};

Error timed_out(const std::string& what, double timeout_s);

/// `where` is "here", or "on" a host.
void warn_of_other_cpu(const Results& profile, const std::string& cpu, const std::string& where,
                       Console& console);

/// Empty if there is none.
std::string memory_shortage(double needed_bytes, std::uint64_t available_bytes,
                            const std::string& machine);

/// Runs the stages side by side on this machine, each in a worker that is started anew so that its
/// memory is all its own. `timeout_s` is for one load or pass.
std::unique_ptr<Transport> local_transport(const std::optional<Cpus>& cpus, double timeout_s,
                                           Console& console);

/// Has the user's llama-server run the stages. It throws if llama.cpp puts a layer or its experts
/// elsewhere than planned.
std::unique_ptr<Transport> llama_cpp_transport(const Results& profile,
                                               const std::optional<Cpus>& cpus, double timeout_s,
                                               Console& console);

}  // namespace shardprof
