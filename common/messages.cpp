#include "common/messages.hpp"

#include "common/codec.hpp"

namespace shardprof::msg {

Bytes encode(const Message& message) { return codec::encode(message); }

Message decode(std::span<const std::byte> bytes) { return codec::decode<Message>(bytes); }

}  // namespace shardprof::msg
