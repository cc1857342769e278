#include "orchestrator/process/worker.hpp"

#include <csignal>
#include <fmt/format.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/process/llama_cpp.hpp"
#include "orchestrator/process/programs.hpp"

namespace shardprof {
namespace {

/// For loading LibTorch from a slow disk, which is no part of any step.
constexpr std::chrono::minutes start_allowance{2};

/// Runs a request to the primed process, and names that process if it is lost.
template <typename Ask>
auto of_primed(const Worker& primed, Ask ask) {
  try {
    return ask();
  } catch (const WorkerFailure& failure) {
    if (!primed.has_ended()) throw;
    std::string cause = failure.what();
    throw PrimedFailure(
        cause.replace(0, std::string_view("the worker").size(), "the primed process"));
  }
}

}  // namespace

Worker::Worker(Channel channel, int pid, std::shared_ptr<Worker> parent, WaitPolicy wait_policy,
               Warn warn)
    : channel_(std::move(channel)),
      pid_(pid),
      parent_(std::move(parent)),
      wait_policy_(std::move(wait_policy)),
      warn_(std::move(warn)),
      starting_(!parent_) {}

Worker::~Worker() {
  try {
    if (!ended_) end();
  } catch (...) {  // NOLINT(bugprone-empty-catch): it is gone, and nobody asks how it went
  }
}

void Worker::pause() {
  ::kill(pid_, SIGSTOP);
  paused_ = true;
  // If it has died instead, the next request finds that out.
  wait(Until::stopped_or_ended);
}

void Worker::post(const msg::Message& request, int attachment) {
  if (ended_) throw WorkerFailure("the worker has ended");
  // Giving up on the primed process would kill all its workers at once.
  wait_policy_.tidying =
      std::holds_alternative<msg::Wait>(request) || std::holds_alternative<msg::Fork>(request);
  try {
    channel_.send(request, attachment);  // if it has gone, `receive` finds that out
  } catch (...) {
    end();
    throw;
  }
  if (std::exchange(paused_, false)) ::kill(pid_, SIGCONT);
}

Packet Worker::receive() {
  WaitPolicy wait_policy = wait_policy_;
  if (std::exchange(starting_, false) && wait_policy.timeout)
    *wait_policy.timeout += start_allowance;
  std::optional<Packet> reply;
  bool in_time = true;
  try {
    in_time = wait_readable(channel_.fd(), wait_policy);
    if (in_time) reply = channel_.receive();
  } catch (...) {
    end();  // its reply would be taken for that of the next request
    throw;
  }
  if (!reply) {
    const ChildState state = end();
    if (in_time) throw WorkerFailure("the worker " + to_string(state));
    throw WorkerFailure(
        fmt::format("the worker timed out after {:g} s; if it is only slow, raise --timeout",
                    wait_policy.timeout->count()));
  }
  if (const auto* warned = std::get_if<msg::Warned>(&reply->message)) {
    if (warn_) warn_("LibTorch says: " + warned->text);
    return receive();
  }
  if (const auto* failed = std::get_if<msg::Failed>(&reply->message)) {
    if (failed->wrong_usage) throw UsageError(failed->cause);
    throw WorkerFailure(failed->cause);
  }
  return std::move(*reply);
}

ChildState Worker::wait(Until until) {
  if (!parent_) return wait_for_child(pid_, until);
  return of_primed(*parent_, [&] { return parent_->ask(msg::Wait{pid_, until}); });
}

ChildState Worker::end() {
  ended_ = true;
  if (is_overdue_to_exit()) {
    // It will die with this process. Hundreds doing so at once must not starve it, or its caller.
    const sched_param lowest{};
    ::sched_setscheduler(pid_, SCHED_IDLE, &lowest);
    throw Interrupted();
  }
  ::kill(pid_, SIGKILL);
  try {
    return wait(Until::ended);
  } catch (...) {
    // It has passed to us.
    if (parent_ && parent_->ended_ && !is_overdue_to_exit()) ::waitpid(pid_, nullptr, 0);
    throw;
  }
}

Spawner::Spawner(WorkerOptions options) : options_(std::move(options)) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
}

std::unique_ptr<Worker> Spawner::start() {
  std::unique_ptr<Worker> worker = options_.spawn == Spawn::fork ? fork() : exec();
  worker->ask(options_.setup);
  return worker;
}

std::unique_ptr<Worker> Spawner::start_anew() {
  if (options_.spawn == Spawn::fork) prime();
  std::unique_ptr<Worker> worker = exec();
  worker->ask(options_.setup);
  return worker;
}

std::vector<int> Spawner::parents() const {
  if (!primed_ || primed_->has_ended()) return {::getpid()};
  return {::getpid(), primed_->pid()};
}

bool Spawner::run_in(const std::optional<PythonModel>& python) {
  if (std::exchange(options_.python, python) == python) return false;
  primed_.reset();
  return true;
}

void Spawner::prime() {
  if (!primed_ || primed_->has_ended()) primed_ = exec();
}

std::unique_ptr<Worker> Spawner::exec() const {
  auto [ours, theirs] = Channel::connected_pair();
  Launch launch = options_.setup.llama_cpp ? llama_worker_launch() : worker_launch({"--serve"});
  if (const auto& python = options_.python)
    launch = python_worker_launch(
        {python->layer_file, std::to_string(python->rank), python->meeting}, python->is_trusted);
  launch.fd = theirs.fd();
  launch.as_fd = worker_channel_fd;
  const int pid = start_child(launch);
  return std::make_unique<Worker>(std::move(ours), pid, nullptr, options_.wait_policy,
                                  options_.warn);
}

std::unique_ptr<Worker> Spawner::fork() {
  prime();
  auto [ours, theirs] = Channel::connected_pair();
  const int socket = theirs.fd();
  const int pid = of_primed(*primed_, [&] { return primed_->ask(msg::Fork{}, socket); }).pid;
  if (pid <= 1) throw WorkerFailure("the primed process gave no process id");
  return std::make_unique<Worker>(std::move(ours), pid, primed_, options_.wait_policy,
                                  options_.warn);
}

}  // namespace shardprof
