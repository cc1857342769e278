#include "fleet/net/post.hpp"

#include <fmt/format.h>

#include "common/codec.hpp"
#include "fleet/net/backoff.hpp"
#include "orchestrator/system/installation.hpp"

namespace shardprof::fleet {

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

Transfer post(const World& world, int to, const Letter& letter) {
  const auto encoded = std::make_shared<Bytes>(codec::encode(letter));
  return world.send(to, Tag::letter, {std::as_writable_bytes(std::span(*encoded)), encoded});
}

std::optional<std::pair<int, Letter>> take_letter(const World& world, int from) {
  const auto taken = take(world, from, Tag::letter);
  if (!taken) return std::nullopt;
  return std::pair(taken->first, codec::decode<Letter>(taken->second.bytes));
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
