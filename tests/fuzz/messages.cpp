#include "common/messages.hpp"

#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  const auto rewrite = [](const std::string& bytes) {
    const Bytes encoded = msg::encode(msg::decode(std::as_bytes(std::span(bytes))));
    return std::string(encoded.begin(), encoded.end());
  };
  require_stable(rewrite(input), rewrite);
}
