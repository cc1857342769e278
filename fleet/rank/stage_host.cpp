#include "fleet/rank/stage_host.hpp"

#include <unistd.h>

#include "common/stage_clocks.hpp"
#include "fleet/net/backoff.hpp"
#include "fleet/rank/relay.hpp"
#include "fleet/rank/seat.hpp"
#include "orchestrator/system/disturbances.hpp"

namespace shardprof::fleet {
namespace {

/// The first stage has no inlet, and the last no outlet.
struct Relays {
  std::optional<Inlet> inlet;
  std::optional<Outlet> outlet;

  bool advance() { return (inlet && inlet->advance()) || (outlet && outlet->advance()); }

  /// Until the network needs a look, or the stage says something to a relay or on `fd`.
  void rest(Backoff& backoff, int fd) const {
    const bool uses_network = (inlet && inlet->has_free_slot()) || (outlet && outlet->is_sending());
    backoff.rest(uses_network ? Backoff::brief : Backoff::idle,
                 {fd, inlet ? inlet->fd() : -1, outlet ? outlet->fd() : -1});
  }
};

}  // namespace

StageHost::StageHost(double timeout_s, Uplink& uplink)
    : timeout_s_(timeout_s),
      uplink_(uplink),
      spawner_(
          {.spawn = Spawn::fork,
           .patience = {std::chrono::duration<double>(timeout_s), [this] { uplink_.attend(); }}}),
      worker_(spawner_.start_anew()) {}

letter::TakenDevice StageHost::load(const letter::LoadStage& request, const ProfileSetup& setup) {
  stage_ = request.stage;
  Place& place = stage_.place;
  spawner_.set_up_with({.libraries = request.libraries});
  place.device = own_device(place.device, spawner_);
  const Bundle& inputs = *setup.inputs.at(1);
  worker_->ask(msg::Setup{place.threads, request.libraries});
  msg::Text uuid =
      worker_->ask(msg::LoadStage{setup.model.files(stage_.layers), place.device, inputs.layout},
                   inputs.segment.fd());
  const bool lacks_number = place.device != "cpu" && place.device == device_kind(place.device);
  return {lacks_number ? place.device + ":0" : place.device, std::move(uuid.text)};
}

Channel StageHost::connect(msg::Side side) {
  auto [ours, theirs] = Channel::connected_pair();
  worker_->ask(msg::Connect{side}, theirs.fd());
  return std::move(ours);
}

msg::Streamed StageHost::run(const letter::RunStage& request, const World& world,
                             Console& console) {
  Relays relays;
  auto& [inlet, outlet] = relays;
  if (request.before) inlet.emplace(world, *request.before, connect(msg::Side::before));
  if (request.after) outlet.emplace(world, *request.after, connect(msg::Side::after));
  const StageClocks clock(1);
  const Cpus& cpus = stage_.place.cpus;
  const std::vector<int> own{::getpid(), worker_->pid()};
  const Activity before = read_activity(cpus, own);
  worker_->post(request.stream, clock.fd());

  std::optional<msg::Streamed> reply;
  Standstill standstill;
  Backoff backoff;
  while (!reply || (outlet && outlet->delivered() < microbatches_in(request.stream))) {
    if (relays.advance()) {
      backoff.reset();
    } else if (!reply && is_readable(worker_->fd())) {
      reply = worker_->collect<msg::Stream>();
    } else {
      uplink_.attend();
      // A stage that waits is held up by another, whose own rank says so.
      const std::uint64_t ticks = clock.ticks(0);
      if (standstill.seconds_at(ticks) > timeout_s_ && ticks % 2 == 1)
        throw timed_out("a pass", timeout_s_);
      relays.rest(backoff, reply ? -1 : worker_->fd());
    }
  }
  for (const std::string& warning :
       disturbances(before, read_activity(cpus, own), static_cast<int>(cpus.size()),
                    stage_.place.threads, "verify again")) {
    console.warning(warning);
  }
  // An idle stage gives way to the last one's check.
  if (outlet) worker_.reset();
  return *reply;
}

std::string StageHost::check(letter::CheckOutputs request, const ProfileSetup& setup) {
  for (PlacedStage& stage : request.stages) {
    if (device_kind(stage.place.device) != "cpu") stage.place.device = stage_.place.device;
    if (request.rounding == msg::Rounding::differs) stage.place = stage_.place;
  }
  return check_outputs(*worker_, setup.model, request.stages, request.rounding);
}

}  // namespace shardprof::fleet
