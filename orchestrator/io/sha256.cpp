#include "orchestrator/io/sha256.hpp"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <memory>

#include "common/error.hpp"
#include "orchestrator/io/signals.hpp"

namespace shardprof {

std::string sha256_of(const fs::path& path) {
  const auto check = [](int status) {
    if (status != 1) throw Error("OpenSSL cannot compute SHA-256");
  };
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  check(EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr));
  read_in_pieces(path, [&](std::string_view piece) {
    throw_if_interrupted();
    check(EVP_DigestUpdate(context.get(), piece.data(), piece.size()));
  });
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  check(EVP_DigestFinal_ex(context.get(), digest.data(), nullptr));
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace shardprof
