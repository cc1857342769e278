#include "worker/serve.hpp"

#include <unistd.h>

#include "common/error.hpp"
#include "worker/error_text.hpp"
#include "worker/inspect/inspect.hpp"
#include "worker/model_inputs.hpp"
#include "worker/pipeline/stage_job.hpp"
#include "worker/range_job.hpp"
#include "worker/runtime.hpp"
#include "worker/script_file.hpp"
#include "worker/split/split.hpp"
#include "worker/weights.hpp"

namespace shardprof {
namespace {

class Server {
 public:
  explicit Server(Channel channel) : channel_(std::move(channel)) {}

  void run() {
    while (std::optional<Packet> packet = channel_.receive()) {
      attachment_ = std::move(packet->attachment);
      try {
        std::visit([&](const auto& request) { answer(request); }, packet->message);
      } catch (const std::exception& error) {
        channel_.send(
            msg::Failed{cause_of(error), dynamic_cast<const UsageError*>(&error) != nullptr});
      }
    }
  }

 private:
  void answer(const msg::Fork& /*request*/) {
    Channel for_child(std::move(attachment_));
    const int parent = ::getpid();
    const int pid = ::fork();
    if (pid < 0) throw os_error("cannot fork a worker");
    if (pid > 0) {
      channel_.send(msg::Forked{pid});
    } else {
      detach_and_die_with(parent);
      std::swap(channel_, for_child);  // closes the parent's, so that its death is seen
    }
  }

  void answer(const msg::Wait& request) {
    channel_.send(wait_for_child(request.pid, request.until));
  }

  void answer(const msg::Setup& request) {
    set_up_runtime(request);
    channel_.send(msg::Done{});
  }

  void answer(const msg::DescribeRuntime& request) { channel_.send(describe_runtime(request)); }

  void answer(const msg::HashFiles& request) {
    Hasher hasher;
    for (const std::string& path : request.paths) hash_script(path, hasher);
    channel_.send(msg::Text{hasher.hex()});
  }

  void answer(const msg::FindDtype& request) {
    channel_.send(msg::Text{weights_dtype(load_script(request.path))});
  }

  void answer(const msg::Split& request) { channel_.send(msg::SplitDone{split_model(request)}); }

  void answer(const msg::ListModules& request) { channel_.send(list_modules(request)); }

  void answer(const msg::MakeInputs& request) {
    const ModelInputs inputs(load_script(request.layer_path), request.file, request.specs,
                             request.declared, request.model_dtype);
    const std::int64_t batch_size =
        request.file.empty() ? request.batch_size : inputs.file_batch_size();
    Bundle bundle = publish_bundle(c10::ivalue::Tuple::create(inputs.at(batch_size)));
    channel_.send(
        msg::MadeInputs{std::move(bundle.layout), inputs.specs(), batch_size, inputs.notes()},
        bundle.segment.fd());
  }

  void answer(const msg::Load& request) {
    if (job_) throw Error("a worker measures only one range");
    channel_.send(job_.emplace(request, Segment::adopt(std::move(attachment_))).loaded());
  }

  void answer(const msg::Pass& request) {
    if (!job_) throw Error("no layers are loaded");
    std::optional<Segment> outputs;
    const msg::Passed reply = job_->pass(request, outputs);
    channel_.send(reply, outputs ? outputs->fd() : -1);
  }

  void answer(const msg::Release& /*request*/) { channel_.send(job_.value().release()); }

  void answer(const msg::Inspect& request) {
    channel_.send(inspect(request, Segment::adopt(std::move(attachment_))));
  }

  void answer(const msg::LoadStage& request) {
    stage_.emplace(request, Segment::adopt(std::move(attachment_)));
    channel_.send(msg::Text{stage_->device_uuid()});
  }

  void answer(const msg::Connect& request) {
    stage_.value().connect(request.side, Channel(std::move(attachment_)));
    channel_.send(msg::Done{});
  }

  void answer(const msg::Stream& request) {
    channel_.send(stage_.value().stream(request, StageClocks(std::move(attachment_))));
  }

  void answer(const msg::CheckOutputs& request) {
    channel_.send(msg::Text{stage_.value().check_outputs(request)});
  }

  template <typename Reply>
  void answer(const Reply& /*message*/) {
    throw Error("a worker was sent a message that is not a request");
  }

  Channel channel_;
  UniqueFd attachment_;
  std::optional<RangeJob> job_;
  std::optional<StageJob> stage_;
};

}  // namespace

void serve(Channel channel) {
  prime_runtime();
  Server server(std::move(channel));
  try {
    server.run();
  } catch (...) {
    // Before the channel closes, or the orchestrator would kill this process and misname the cause.
    std::terminate();
  }
}

}  // namespace shardprof
