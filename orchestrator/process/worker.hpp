// Worker processes, as the orchestrator holds them.
//
// A process that links LibTorch takes about a third of a second to start. So the orchestrator
// starts one, which primes the runtimes and forks the rest. `--spawn exec` starts each worker anew,
// and runs the same code.
//
// A forked worker is the primed process's child, so that process waits for it on our behalf. If
// the primed process dies its workers die too, and pass to us, as the orchestrator is a subreaper.
// Either way an id is never signalled after it has been reaped.
#pragma once

#include <memory>
#include <optional>

#include "common/channel.hpp"
#include "common/error.hpp"
#include "orchestrator/base/terminal.hpp"
#include "orchestrator/process/child.hpp"

namespace shardprof {

/// A worker threw, crashed, was killed or hung.
class WorkerFailure : public Error {
 public:
  using Error::Error;
};

/// The primed process did, which ends every worker that it forked.
class PrimedFailure : public WorkerFailure {
 public:
  using WorkerFailure::WorkerFailure;
};

/// The worker was refused memory, on the host or on its device.
class OutOfMemory : public WorkerFailure {
 public:
  using WorkerFailure::WorkerFailure;
};

/// Is told of what LibTorch warns of in a worker.
using Warn = std::function<void(const std::string&)>;

inline Warn warnings_to(Console& console) {
  return [&console](const std::string& text) { console.warning(text); };
}

class Worker {
 public:
  /// `parent` is the primed process that forked it, or null if it is our own child.
  Worker(Channel channel, int pid, std::shared_ptr<Worker> parent, WaitPolicy wait_policy,
         Warn warn);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  /// Throws `WorkerFailure` or `Interrupted`. `received` gets the reply's attachment.
  template <typename Request>
  typename Request::Reply ask(const Request& request, int attachment = -1,
                              UniqueFd* received = nullptr) {
    post(request, attachment);
    return collect<Request>(received);
  }

  /// The two halves of `ask`, for workers that run side by side. `fd` is readable once the reply or
  /// the worker's death has arrived.
  void post(const msg::Message& request, int attachment = -1);
  template <typename Request>
  typename Request::Reply collect(UniqueFd* received = nullptr) {
    Packet packet = receive();
    auto* reply = std::get_if<typename Request::Reply>(&packet.message);
    if (reply == nullptr) throw WorkerFailure("the worker gave an answer to another question");
    if (received != nullptr) *received = std::move(packet.attachment);
    return std::move(*reply);
  }
  int fd() const { return channel_.fd(); }

  /// For a request that does the work of several.
  void multiply_timeout(int factor) {
    if (wait_policy_.timeout) *wait_policy_.timeout *= factor;
  }

  /// Stops the process, so that its idle threads cannot spin. The next request continues it.
  void pause();

  int pid() const { return pid_; }
  bool has_ended() const { return ended_; }

 private:
  Packet receive();
  ChildState wait(Until until);
  /// Kills and reaps it, and returns how it ended, which is not by our hand if it was dying anyway.
  ChildState end();

  Channel channel_;
  int pid_;
  std::shared_ptr<Worker> parent_;
  WaitPolicy wait_policy_;
  Warn warn_;
  bool starting_;
  bool paused_ = false;
  bool ended_ = false;
};

enum class Spawn { fork, exec };

/// Workers for eager layers are Python processes, each of which has built the model.
struct PythonModel {
  std::string layer_file;   // Any one of the model's will do.
  bool is_trusted = false;  // The user allows the code that the file names to be run.
  // The ranks of a stage find each other through this file. With none, a rank runs by itself.
  std::string meeting;
  int rank = 0;

  bool operator==(const PythonModel&) const = default;
};

struct WorkerOptions {
  Spawn spawn = Spawn::exec;
  msg::Setup setup;
  WaitPolicy wait_policy;
  Warn warn;
  std::optional<PythonModel> python;
};

/// Starts fresh workers. It starts a primed process when it first needs one, and again if that
/// dies.
class Spawner {
 public:
  explicit Spawner(WorkerOptions options);
  std::unique_ptr<Worker> start();
  /// Never forked. The primed process, if one is to be, starts up at the same time.
  std::unique_ptr<Worker> start_anew();

  /// Starts the primed process now, unless it is running.
  void prime();
  /// For the workers that start from now on.
  void set_up_with(msg::Setup setup) { options_.setup = std::move(setup); }

  /// The same. Returns whether they differ from those so far. Its old primed process ends with the
  /// last of its workers.
  bool run_in(const std::optional<PythonModel>& python);

  /// This process and the primed one: those that reap workers.
  std::vector<int> parents() const;

 private:
  std::unique_ptr<Worker> exec() const;
  std::unique_ptr<Worker> fork();

  WorkerOptions options_;
  std::shared_ptr<Worker> primed_;
};

}  // namespace shardprof
