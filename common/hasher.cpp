#include "common/hasher.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardprof {

struct Hasher::State {
  XXH3_state_t xxh3;
};

Hasher::Hasher() : state_(std::make_unique<State>()) { XXH3_128bits_reset(&state_->xxh3); }

Hasher::~Hasher() = default;

void Hasher::add(std::string_view field) {
  const std::string length = std::to_string(field.size()) + ":";
  XXH3_128bits_update(&state_->xxh3, length.data(), length.size());
  XXH3_128bits_update(&state_->xxh3, field.data(), field.size());
}

std::string Hasher::hex() const {
  XXH128_canonical_t digest;
  XXH128_canonicalFromHash(&digest, XXH3_128bits_digest(&state_->xxh3));
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  for (const unsigned byte : digest.digest) {
    text += digits[byte / 16];
    text += digits[byte % 16];
  }
  return text;
}

std::string hash_of(std::string_view field) {
  Hasher hasher;
  hasher.add(field);
  return hasher.hex();
}

}  // namespace shardprof
