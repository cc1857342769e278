#include "common/channel.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <sys/socket.h>

#include "common/codec.hpp"
#include "common/error.hpp"
#include "common/limits.hpp"

namespace shardprof {
namespace {

using Descriptors = std::array<int, 2>;

/// Making, mapping and freeing a segment takes as long as a small layer does.
constexpr std::size_t most_inline_bytes = 2048;

/// With room for a short message and the descriptors. It points into itself, so it stays where it
/// is made.
struct Datagram {
  struct {
    bool has_segment = false;  // which is then the first descriptor
    std::array<std::byte, most_inline_bytes> message{};
  } content;
  iovec data{&content, sizeof(content)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Descriptors))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

bool peer_has_gone() { return errno == EPIPE || errno == ECONNRESET; }

}  // namespace

Bytes msg::encode(const Message& message) { return codec::encode(message); }

msg::Message msg::decode(std::span<const std::byte> bytes) { return codec::decode<Message>(bytes); }

std::pair<Channel, Channel> Channel::connected_pair() {
  Descriptors ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw os_error("cannot create a socket pair");
  }
  return {Channel(UniqueFd(ends[0])), Channel(UniqueFd(ends[1]))};
}

bool Channel::send(const msg::Message& message, int attachment) const {
  const Bytes encoded = msg::encode(message);
  const auto bytes = std::as_bytes(std::span(encoded));
  Datagram datagram;
  std::optional<Segment> body;
  std::vector<int> descriptors;
  datagram.content.has_segment = bytes.size() > most_inline_bytes;
  datagram.data.iov_len = sizeof(bool);
  if (datagram.content.has_segment) {
    descriptors.push_back(body.emplace(Segment::publish(bytes.size(), {{0, bytes}})).fd());
  } else {
    std::ranges::copy(bytes, datagram.content.message.begin());
    datagram.data.iov_len += bytes.size();
  }
  if (attachment >= 0) descriptors.push_back(attachment);

  const std::size_t size = descriptors.size() * sizeof(int);
  cmsghdr* control = CMSG_FIRSTHDR(&datagram.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(size);
  std::ranges::copy(std::as_bytes(std::span(descriptors)),
                    reinterpret_cast<std::byte*>(CMSG_DATA(control)));
  datagram.header.msg_controllen = size > 0 ? CMSG_SPACE(size) : 0;
  while (::sendmsg(fd(), &datagram.header, MSG_NOSIGNAL) < 0) {
    if (peer_has_gone()) return false;
    if (errno != EINTR) throw os_error("cannot send to the other process");
  }
  return true;
}

std::optional<Packet> Channel::receive() const {
  Datagram datagram;
  ssize_t received = 0;
  while ((received = ::recvmsg(fd(), &datagram.header, MSG_CMSG_CLOEXEC)) < 0) {
    if (peer_has_gone()) return std::nullopt;
    if (errno != EINTR) throw os_error("cannot receive from the other process");
  }
  if (received == 0) return std::nullopt;

  Descriptors descriptors{-1, -1};
  if (const cmsghdr* control = CMSG_FIRSTHDR(&datagram.header)) {
    std::memcpy(descriptors.data(), CMSG_DATA(control), control->cmsg_len - CMSG_LEN(0));
  }
  UniqueFd first(descriptors[0]);
  UniqueFd second(descriptors[1]);
  if ((datagram.header.msg_flags & MSG_CTRUNC) != 0) {
    throw Error("too many open files to receive a message; raise `ulimit -n`");
  }
  if (!datagram.content.has_segment) {
    const std::span message(datagram.content.message.data(), received - sizeof(bool));
    return Packet{msg::decode(message), std::move(first)};
  }
  const Segment segment = Segment::adopt(std::move(first));
  if (segment.size() > limits::message_bytes) throw Error("a message is past the size limit");
  const Mapping mapping = segment.map_read_only();
  return Packet{msg::decode(mapping.bytes()), std::move(second)};
}

std::optional<Requests> Requests::of_program(int argc, char** argv) {
  if (argc != 2 || std::string_view(argv[1]) != "--serve" ||
      ::fcntl(worker_channel_fd, F_SETFD, FD_CLOEXEC) != 0) {
    std::fputs("this program is started by shardprof; see `shardprof --help`\n", stderr);
    return std::nullopt;
  }
  ::dup2(STDERR_FILENO, STDOUT_FILENO);  // what a model prints must not mix with results
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  return Requests(Channel(UniqueFd(worker_channel_fd)));
}

std::optional<Packet> Requests::next() {
  while (std::optional<Packet> packet = channel_.receive()) {
    try {
      if (const auto* wait = std::get_if<msg::Wait>(&packet->message)) {
        reply(wait_for_child(wait->pid, wait->until));
      } else if (std::holds_alternative<msg::Fork>(packet->message)) {
        fork(Channel(std::move(packet->attachment)));
      } else {
        return packet;
      }
    } catch (const Error& error) {
      reply(msg::Failed{error.what()});
    }
  }
  return std::nullopt;
}

void Requests::fork(Channel for_child) {
  const int parent = ::getpid();
  const int pid = ::fork();
  if (pid < 0) throw os_error("cannot fork a worker");
  if (pid > 0) {
    reply(msg::Forked{pid});
  } else {
    detach_and_die_with(parent);
    std::swap(channel_, for_child);  // closes the parent's, so that its death is seen
  }
}

}  // namespace shardprof
