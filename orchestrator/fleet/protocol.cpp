#include "orchestrator/fleet/protocol.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <poll.h>
#include <utility>

#include "common/codec.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/signals.hpp"

namespace shardprof::fleet {

rpc::Values rpc::Values::of(const Bundle& bundle) {
  const Mapping mapping = bundle.segment.map_read_only();
  const auto* first = reinterpret_cast<const std::uint8_t*>(mapping.bytes().data());
  return {bundle.layout, Bytes(first, first + mapping.bytes().size())};
}

Bundle rpc::Values::published() const {
  return {layout, Segment::publish(bytes.size(), {{0, std::as_bytes(std::span(bytes))}})};
}

void Backoff::rest(Seconds longest, const std::vector<int>& fds) {
  constexpr Seconds shortest{20e-6};
  constexpr double share_of_wait = 1.0 / 8;
  throw_if_interrupted();
  const Clock::time_point now = Clock::now();
  const Seconds look = now - std::exchange(last_look_, now);
  // MPI does not say whether a look moved any data, but one that did takes longer. So does the
  // first after a sleep, which is therefore repeated.
  if (std::exchange(has_slept_, false)) return;
  if (look > shortest) {
    idle_since_ = now;
    return;
  }
  const auto sleep = std::chrono::duration_cast<std::chrono::nanoseconds>(
      std::clamp<Seconds>(share_of_wait * (now - idle_since_), shortest, longest));
  const timespec timeout{.tv_nsec = sleep.count()};
  std::vector<pollfd> watched;
  watched.reserve(fds.size());
  for (const int fd : fds) watched.push_back({.fd = fd, .events = POLLIN});
  ::ppoll(watched.data(), watched.size(), &timeout, nullptr);
  has_slept_ = true;
}

void wait_for(Transfer transfer) {
  for (Backoff backoff; !transfer.is_done();) backoff.rest(Backoff::brief);
}

std::optional<std::pair<int, Buffer>> take(const World& world, int from, Tag tag) {
  const std::optional<World::Arrival> arrival = world.peek(from, tag);
  if (!arrival) return std::nullopt;
  const Buffer buffer = Buffer::of_size(arrival->bytes);
  wait_for(world.receive(arrival->from, tag, buffer));
  return std::pair(arrival->from, buffer);
}

Transfer post(const World& world, int to, const RankMessage& message) {
  const auto encoded = std::make_shared<Bytes>(codec::encode(message));
  return world.send(to, Tag::message, {std::as_writable_bytes(std::span(*encoded)), encoded});
}

std::optional<std::pair<int, RankMessage>> take_message(const World& world, int from) {
  const auto taken = take(world, from, Tag::message);
  if (!taken) return std::nullopt;
  return std::pair(taken->first, codec::decode<RankMessage>(taken->second.bytes));
}

void check_versions(const World& world) {
  const std::string ours = version();
  if (world.rank() > 0) {
    wait_for(world.send(0, Tag::version, Buffer::copy_of(std::as_bytes(std::span(ours)))));
    return;
  }
  Backoff backoff;
  for (int left = world.size() - 1; left > 0;) {
    const auto taken = take(world, any_rank, Tag::version);
    if (!taken) {
      backoff.rest(Backoff::idle);
      continue;
    }
    --left;
    const std::span<std::byte> bytes = taken->second.bytes;
    const std::string theirs(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    if (theirs == ours) continue;
    throw Error(
        fmt::format("rank {} has shardprof {} and rank 0 has {}; install one release on all",
                    taken->first, theirs, ours));
  }
}

}  // namespace shardprof::fleet
