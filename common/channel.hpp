// Messages between two processes.
//
// A short message crosses on the socket, and a long one is published as a segment of its own.
// Either may have the descriptor of one attachment with it. So the socket wakes the other side and
// reports its death, while results and tensors of any size cross in shared memory.
#pragma once

#include <optional>
#include <utility>

#include "common/messages.hpp"
#include "common/os.hpp"

namespace shardprof {

/// The descriptor on which a newly started worker finds its channel.
constexpr int worker_channel_fd = 3;

struct Packet {
  msg::Message message;
  UniqueFd attachment;
};

class Channel {
 public:
  static std::pair<Channel, Channel> connected_pair();
  explicit Channel(UniqueFd socket) : socket_(std::move(socket)) {}

  /// False if the other side has gone.
  bool send(const msg::Message& message, int attachment = -1) const;
  /// Blocks; empty if the other side has gone.
  std::optional<Packet> receive() const;

  int fd() const { return socket_.get(); }

 private:
  UniqueFd socket_;
};

/// A worker's end of its channel.
class Requests {
 public:
  /// Empty unless the orchestrator has started this program. Otherwise stdout now goes to stderr.
  static std::optional<Requests> of_program(int argc, char** argv);

  /// Empty once the orchestrator has hung up. It answers those to a primed process itself, and so
  /// also returns in each worker that it forks.
  std::optional<Packet> next();
  void reply(const msg::Message& message, int attachment = -1) const {
    channel_.send(message, attachment);
  }

 private:
  explicit Requests(Channel channel) : channel_(std::move(channel)) {}
  void fork(Channel for_child);

  Channel channel_;
};

}  // namespace shardprof
