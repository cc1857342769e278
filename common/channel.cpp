#include "common/channel.hpp"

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

/// One byte, with room for the descriptors. It points into itself, so it stays where it is made.
struct Datagram {
  char byte = 0;
  iovec data{&byte, 1};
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
  const Segment body = Segment::publish(encoded.size(), {{0, std::as_bytes(std::span(encoded))}});
  const Descriptors descriptors{body.fd(), attachment};
  const std::size_t size = (attachment < 0 ? 1 : 2) * sizeof(int);

  Datagram datagram;
  cmsghdr* control = CMSG_FIRSTHDR(&datagram.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(size);
  std::memcpy(CMSG_DATA(control), descriptors.data(), size);
  datagram.header.msg_controllen = CMSG_SPACE(size);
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
  UniqueFd body(descriptors[0]);
  UniqueFd attachment(descriptors[1]);
  if ((datagram.header.msg_flags & MSG_CTRUNC) != 0) {
    throw Error("too many open files to receive a message; raise `ulimit -n`");
  }
  const Segment segment = Segment::adopt(std::move(body));
  if (segment.size() > limits::message_bytes) throw Error("a message is past the size limit");
  const Mapping mapping = segment.map_read_only();
  return Packet{msg::decode(mapping.bytes()), std::move(attachment)};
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
