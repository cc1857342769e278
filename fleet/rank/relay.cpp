#include "fleet/rank/relay.hpp"

#include <poll.h>

#include "fleet/net/post.hpp"

namespace shardprof::fleet {
namespace {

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

}  // namespace

bool is_readable(int fd) {
  pollfd watched{.fd = fd, .events = POLLIN};
  return ::poll(&watched, 1, 0) > 0;
}

bool Outlet::advance() {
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

void Outlet::send(Packet packet) {
  std::shared_ptr<SharedBuffer>& slot = slots_[queued_++ % queue_slots];
  if (packet.attachment) {
    slot = std::make_shared<SharedBuffer>(SharedBuffer::adopt(std::move(packet.attachment)));
  }
  const Buffer tensors = front_of(slot, bytes_of(std::get<msg::Queued>(packet.message).layout));
  const Bytes layout = msg::encode(packet.message);
  Transfer first = world_.send(to_, Tag::layout, Buffer::copy_of(std::as_bytes(std::span(layout))));
  // Or MPI would buffer small values, and the stage could run any distance ahead.
  under_way_.emplace_back(std::move(first), world_.hand(to_, Tag::tensors, tensors));
}

bool Inlet::advance() {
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

bool Inlet::begin_to_receive() {
  const auto taken = take(world_, from_, Tag::layout);
  if (!taken) return false;
  layout_ = std::get<msg::Queued>(msg::decode(taken->second.bytes));
  const std::size_t bytes = bytes_of(layout_.layout);
  std::shared_ptr<SharedBuffer>& slot = slots_[queued_ % queue_slots];
  if (!slot || slot->bytes().size() < bytes) {
    slot = std::make_shared<SharedBuffer>(SharedBuffer::create(slot ? 2 * bytes : bytes));
    new_memory_ = slot->fd();
  }
  tensors_.emplace(world_.receive(from_, Tag::tensors, front_of(slot, bytes)));
  return true;
}

}  // namespace shardprof::fleet
