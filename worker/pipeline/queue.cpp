#include "worker/pipeline/queue.hpp"

#include <ATen/ops/empty.h>
#include <algorithm>
#include <ctime>
#include <future>

#include "worker/device/threads.hpp"
#include "worker/tensors/bundle_io.hpp"

namespace shardprof {
namespace {

Packet wait_for_packet(Channel& channel) {
  sleep_until_readable(channel.fd());
  std::optional<Packet> packet = channel.receive();
  if (!packet) throw CutOff();
  return std::move(*packet);
}

}  // namespace

void QueueSender::send(const c10::IValue& value) {
  if (sent_ >= slots_.size()) wait_for_packet(channel_);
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
  Packet packet = wait_for_packet(channel_);
  std::optional<SharedBuffer>& slot = slots_[received_++ % slots_.size()];
  if (packet.attachment) {
    if (slot) outgrown_.push_back(std::move(*slot));
    slot = SharedBuffer::adopt(std::move(packet.attachment));
  }
  return unpack_bundle(std::get<msg::Queued>(packet.message).layout, slot.value().bytes());
}

void QueueReceiver::release() {
  if (!channel_.send(msg::Done{})) throw CutOff();
}

namespace {

constexpr int timed_rounds = 15;

/// So the other end does not count, even where the two share a CPU.
double seconds_of_this_thread() {
  timespec now{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

/// The median time of `step` at one end of a queue, each after a `pass`, while the other end is
/// served in a thread of its own.
template <typename End, typename OtherEnd>
double time_end(const std::function<void()>& pass, const std::function<void(End&)>& step,
                const std::function<void(OtherEnd&)>& serve) {
  auto [near, far] = Channel::connected_pair();
  const auto serve_at = [&](Channel channel) {
    OtherEnd other(std::move(channel));
    serve(other);
  };
  std::future<void> served = std::async(std::launch::async, serve_at, std::move(far));
  End end(std::move(near));  // which closes first if this fails, and so ends the thread
  std::vector<double> times_s;
  for (int round = 0; round < timed_rounds; ++round) {
    pass();
    const double start_s = seconds_of_this_thread();
    try {
      step(end);
    } catch (const CutOff&) {
      served.get();  // which throws the cause
      throw;
    }
    times_s.push_back(seconds_of_this_thread() - start_s);
  }
  served.get();
  std::ranges::sort(times_s);
  return times_s[timed_rounds / 2];
}

void take(QueueReceiver& receiver) {
  receiver.receive();
  receiver.release();
}

}  // namespace

msg::HandOvers time_hand_overs(const msg::TimeHandOvers& request) {
  const at::Tensor weights = at::empty({static_cast<std::int64_t>(request.pass_bytes)}, at::kByte);
  const auto pass = [&] { weights.add_(1); };
  msg::HandOvers found;
  for (const std::uint64_t bytes : request.bytes) {
    const at::Tensor value = at::empty({static_cast<std::int64_t>(bytes)}, at::kByte);
    const auto pass_to_value = [&] {
      pass();
      value.fill_(1);
    };
    const auto give = [&](QueueSender& sender) { sender.send(value); };
    const auto keep_empty = [](QueueReceiver& receiver) {
      for (int round = 0; round < timed_rounds; ++round) take(receiver);
    };
    const auto keep_full = [&](QueueSender& sender) {
      for (int round = 0; round < timed_rounds + queue_slots; ++round) give(sender);
    };
    found.by_size.push_back({bytes,
                             time_end<QueueSender, QueueReceiver>(pass_to_value, give, keep_empty),
                             time_end<QueueReceiver, QueueSender>(pass, take, keep_full)});
  }
  return found;
}

}  // namespace shardprof
