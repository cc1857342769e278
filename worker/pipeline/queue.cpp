#include "worker/pipeline/queue.hpp"

#include <ATen/ops/empty.h>
#include <algorithm>
#include <chrono>

#include "worker/tensors/bundle_io.hpp"

namespace shardprof {

void QueueSender::send(const c10::IValue& value) {
  if (sent_ >= slots_.size() && !channel_.receive()) throw CutOff();
  std::optional<SharedBuffer>& slot = slots_[sent_++ % slots_.size()];
  int new_memory = -1;
  const auto write = [&](std::size_t size, const std::vector<Segment::Piece>& pieces) {
    if (!slot || slot->bytes().size() < size) {
      // Where sizes depend on the data, doubling keeps this rare. Unused pages take no memory.
      slot = SharedBuffer::create(slot ? 2 * size : size);
      new_memory = slot->fd();
    }
    for (const auto& [offset, bytes] : pieces) {
      std::ranges::copy(bytes, slot->bytes().subspan(offset).begin());
    }
  };
  const msg::Queued message{pack_bundle(value, write)};
  if (!channel_.send(message, new_memory)) throw CutOff();
}

c10::IValue QueueReceiver::receive() {
  std::optional<Packet> packet = channel_.receive();
  if (!packet) throw CutOff();
  std::optional<SharedBuffer>& slot = slots_[received_++ % slots_.size()];
  if (packet->attachment) {
    if (slot) outgrown_.push_back(std::move(*slot));
    slot = SharedBuffer::adopt(std::move(packet->attachment));
  }
  return unpack_bundle(std::get<msg::Queued>(packet->message).layout, slot.value().bytes());
}

void QueueReceiver::release() {
  if (!channel_.send(msg::Done{})) throw CutOff();
}

msg::HandOvers time_hand_overs(const msg::TimeHandOvers& request) {
  constexpr std::size_t rounds = 15;
  const auto now = std::chrono::steady_clock::now;
  const at::Tensor weights = at::empty({static_cast<std::int64_t>(request.pass_bytes)}, at::kByte);
  msg::HandOvers found;
  for (const std::uint64_t bytes : request.bytes) {
    auto [one, other] = Channel::connected_pair();
    QueueSender sender(std::move(one));
    QueueReceiver receiver(std::move(other));
    const at::Tensor value = at::empty({static_cast<std::int64_t>(bytes)}, at::kByte);
    const auto after_a_pass = [&](const auto& step) {
      weights.add_(1);
      value.fill_(1);
      const auto start = now();
      step();
      return std::chrono::duration<double>(now() - start).count();
    };
    std::vector<double> sending_s;
    std::vector<double> receiving_s;
    for (std::size_t round = 0; round < rounds; ++round) {
      sending_s.push_back(after_a_pass([&] { sender.send(value); }));
      receiving_s.push_back(after_a_pass([&] {
        receiver.receive();
        receiver.release();
      }));
    }
    std::ranges::sort(sending_s);
    std::ranges::sort(receiving_s);
    found.by_size.push_back({bytes, sending_s[rounds / 2], receiving_s[rounds / 2]});
  }
  return found;
}

}  // namespace shardprof
