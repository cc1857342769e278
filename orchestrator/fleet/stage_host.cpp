#include "orchestrator/fleet/stage_host.hpp"

#include <array>
#include <deque>
#include <list>
#include <poll.h>
#include <unistd.h>

#include "common/channel.hpp"
#include "common/shared_memory.hpp"
#include "orchestrator/base/disturbances.hpp"
#include "orchestrator/fleet/binding.hpp"
#include "orchestrator/model/compiler.hpp"

namespace shardprof::fleet {
namespace {

// Carries a pipeline's queue from one host to the next.
//
// To its stage, each half looks like the neighbouring stage of a pipeline on one machine
// (worker/pipeline/queue.hpp), so the worker knows nothing of MPI. Tensors go straight from a slot
// of the sender's queue into one of the receiver's, while both stages compute on others.

using Slots = std::array<std::shared_ptr<SharedBuffer>, queue_slots>;

/// The part of a slot that holds the value.
std::size_t bytes_of(const BundleLayout& layout) {
  std::size_t end = 0;
  for (const auto& [offset, size] : layout.storages) end = std::max(end, offset + size);
  return end;
}

Buffer front_of(const std::shared_ptr<SharedBuffer>& slot, std::size_t bytes) {
  if (!slot || bytes > slot->bytes().size())
    throw Error("a stage's output is larger than its slot");
  return {slot->bytes().first(bytes), slot};
}

/// Whether a receive from it would not block. False for -1.
bool is_readable(int fd) {
  pollfd watched{.fd = fd, .events = POLLIN};
  return ::poll(&watched, 1, 0) > 0;
}

/// Sends what this host's stage gives.
class Outlet {
 public:
  Outlet(const World& world, const rpc::QueueEnd& end, Channel stage)
      : world_(world), to_(end.other_rank), lane_(end.lane), stage_(std::move(stage)) {}

  /// Does what can be done without waiting. True if that was anything.
  bool advance() {
    if (is_readable(fd())) {
      std::optional<Packet> packet = stage_.receive();
      has_stage_ = packet.has_value();
      if (packet) send(std::move(*packet));
      return true;
    }
    if (under_way_.empty()) return false;
    auto& [layout, tensors] = under_way_.front();
    if (!layout.is_done() || !tensors.is_done()) return false;
    under_way_.pop_front();
    stage_.send(msg::Done{});
    return true;
  }

  /// Readable when the stage has filled a slot; -1 once it has gone.
  int fd() const { return has_stage_ ? stage_.fd() : -1; }
  bool is_sending() const { return !under_way_.empty(); }
  /// Once the stage has answered, all that it has sent can be read.
  bool has_delivered_all() const { return !is_sending() && !is_readable(fd()); }

 private:
  void send(Packet packet) {
    std::shared_ptr<SharedBuffer>& slot = slots_[queued_++ % queue_slots];
    if (packet.attachment) {
      slot = std::make_shared<SharedBuffer>(SharedBuffer::adopt(std::move(packet.attachment)));
    }
    const Buffer tensors = front_of(slot, bytes_of(std::get<msg::Queued>(packet.message).layout));
    const Bytes layout = msg::encode(packet.message);
    Transfer first = world_.send(to_, in_lane(Tag::layout, lane_),
                                 Buffer::copy_of(std::as_bytes(std::span(layout))));
    // Or MPI would buffer small values, and the stage could run any distance ahead.
    under_way_.emplace_back(std::move(first),
                            world_.hand(to_, in_lane(Tag::tensors, lane_), tensors));
  }

  const World& world_;
  int to_;
  int lane_;
  Channel stage_;
  bool has_stage_ = true;
  Slots slots_;
  std::uint64_t queued_ = 0;
  std::deque<std::pair<Transfer, Transfer>> under_way_;  // the layout and the tensors
};

/// Receives what this host's stage takes.
class Inlet {
 public:
  Inlet(const World& world, const rpc::QueueEnd& end, Channel stage)
      : world_(world), from_(end.other_rank), lane_(end.lane), stage_(std::move(stage)) {}

  bool advance() {
    if (is_readable(fd())) {
      has_stage_ = stage_.receive().has_value();
      if (has_stage_) ++released_;
      return true;
    }
    if (!tensors_) return has_free_slot() && begin_to_receive();
    if (!tensors_->is_done()) return false;
    tensors_.reset();
    ++queued_;
    stage_.send(layout_, std::exchange(new_memory_, -1));
    return true;
  }

  /// Readable when the stage has freed a slot; -1 once it has gone.
  int fd() const { return has_stage_ ? stage_.fd() : -1; }
  /// Whether it waits for the network, and not only for the stage.
  bool has_free_slot() const { return queued_ - released_ < queue_slots; }

 private:
  bool begin_to_receive() {
    const auto taken = take(world_, from_, in_lane(Tag::layout, lane_));
    if (!taken) return false;
    layout_ = std::get<msg::Queued>(msg::decode(taken->second.bytes));
    const std::size_t bytes = bytes_of(layout_.layout);
    std::shared_ptr<SharedBuffer>& slot = slots_[queued_ % queue_slots];
    if (!slot || slot->bytes().size() < bytes) {
      slot = std::make_shared<SharedBuffer>(SharedBuffer::create(slot ? 2 * bytes : bytes));
      new_memory_ = slot->fd();
    }
    tensors_.emplace(world_.receive(from_, in_lane(Tag::tensors, lane_), front_of(slot, bytes)));
    return true;
  }

  const World& world_;
  int from_;
  int lane_;
  Channel stage_;
  bool has_stage_ = true;
  Slots slots_;
  int queued_ = 0;
  int released_ = 0;
  // Of the value that is arriving:
  msg::Queued layout_;
  std::optional<Transfer> tensors_;
  int new_memory_ = -1;
};

/// There is one for each of the worker's queues.
struct Relays {
  std::list<Inlet> inlets;
  std::list<Outlet> outlets;

  bool advance() {
    return std::ranges::any_of(inlets, &Inlet::advance) ||
           std::ranges::any_of(outlets, &Outlet::advance);
  }

  /// Until the network needs a look, or the stage says something to a relay or on `fd`.
  void rest(Backoff& backoff, int fd) const {
    const bool uses_network = std::ranges::any_of(inlets, &Inlet::has_free_slot) ||
                              std::ranges::any_of(outlets, &Outlet::is_sending);
    std::vector<int> fds{fd};
    std::ranges::transform(inlets, std::back_inserter(fds), &Inlet::fd);
    std::ranges::transform(outlets, std::back_inserter(fds), &Outlet::fd);
    backoff.rest(uses_network ? Backoff::brief : Backoff::idle, fds);
  }
};

}  // namespace

StageHost::StageHost(double timeout_s, LeaderHooks& hooks, Console& console)
    : timeout_s_(timeout_s),
      hooks_(hooks),
      spawner_(
          {.spawn = Spawn::fork,
           .wait_policy = {std::chrono::duration<double>(timeout_s), [this] { hooks_.poll(); }},
           .warn = warnings_to(console)}),
      first_worker_(spawner_.start_anew()) {}

rpc::TakenDevice StageHost::load(const rpc::LoadStage& request, const ProfileSetup& setup) {
  auto& [worker, stage, stream] = pipelines_[request.pipeline];
  if (spawner_.run_in(setup.model.python())) first_worker_.reset();
  worker = first_worker_ ? std::move(first_worker_) : spawner_.start_anew();
  stage = request.stage;
  Place& place = stage.place;
  spawner_.set_up_with({.libraries = stage.libraries});
  place.device = own_device(place.device, spawner_);
  compile_layers(setup.model, place.device, spawner_);
  worker->ask(msg::Setup{place.threads, stage.libraries});
  msg::Text uuid = worker->ask(stage.load_request(setup), setup.inputs.at(1)->segment.fd());
  const bool lacks_number = place.device != "cpu" && place.device == device_kind(place.device);
  return {lacks_number ? place.device + ":0" : place.device, std::move(uuid.text)};
}

msg::StreamedStages StageHost::run(const rpc::RunStage& request, const World& world,
                                   Console& console) {
  auto& [worker, stage, stream] = pipelines_.at(request.pipeline);
  stream = request.stream;
  Relays relays;
  for (const rpc::QueueEnd& end : request.queues) {
    auto [ours, theirs] = Channel::connected_pair();
    worker->ask(end.own, theirs.fd());
    if (end.own.sends) {
      relays.outlets.emplace_back(world, end, std::move(ours));
    } else {
      relays.inlets.emplace_back(world, end, std::move(ours));
    }
  }
  const StageClocks clocks(stream.stage + 1);
  const Cpus& cpus = stage.place.cpus;
  const std::vector<int> own{::getpid(), worker->pid()};
  const DisturbanceWatch watch(cpus, own);
  worker->post(request.stream, clocks.fd());

  std::optional<msg::StreamedStages> reply;
  StallTimer stall;
  Backoff backoff;
  while (!reply || !std::ranges::all_of(relays.outlets, &Outlet::has_delivered_all)) {
    if (relays.advance()) {
      backoff.reset();
    } else if (!reply && is_readable(worker->fd())) {
      reply = worker->collect<msg::Stream>();
    } else {
      hooks_.poll();
      // A stage that waits is held up by another, whose own rank says so.
      const std::uint64_t ticks = clocks.ticks(stream.stage);
      if (stall.seconds_at(ticks) > timeout_s_ && ticks % 2 == 1)
        throw timed_out("a pass", timeout_s_);
      relays.rest(backoff, reply ? -1 : worker->fd());
    }
  }
  for (const std::string& warning : watch.warnings(own, stage.place.threads, "verify again")) {
    console.warning(warning);
  }
  worker->pause();
  return *reply;
}

msg::Seconds StageHost::time_reference(const rpc::TimeReference& request) {
  Worker& worker = *pipelines_.at(request.pipeline).worker;
  const msg::Seconds time = worker.ask(msg::TimeReference{});
  worker.pause();
  return time;
}

rpc::Chained StageHost::check(const rpc::CheckOutputs& request, const ProfileSetup& setup) {
  const auto [worker, stage, stream] = std::move(pipelines_.at(request.pipeline));
  pipelines_.clear();
  if (stream.train) return {};
  msg::CheckOutputs own{.tokens = request.tokens};
  UniqueFd segment;
  if (request.values) {
    own.values = request.values->layout;
    segment = UniqueFd(::dup(request.values->published().segment.fd()));
  }
  const msg::Chained chained =
      run_unsplit_chain({&*worker}, setup.model, {stage}, stream, own, segment);
  if (!chained.values) return {.difference = chained.difference};
  return {rpc::Values::of({*chained.values, Segment::adopt(std::move(segment))})};
}

}  // namespace shardprof::fleet
