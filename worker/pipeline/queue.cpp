#include "worker/pipeline/queue.hpp"

#include <algorithm>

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

}  // namespace shardprof
