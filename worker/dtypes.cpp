#include "worker/dtypes.hpp"

#include <string_view>

#include "common/error.hpp"

namespace shardprof {
namespace {
constexpr std::string_view prefix = "torch.";
}

std::string dtype_name(c10::ScalarType type) {
  return std::string(prefix) + std::string(c10::getDtypeNames(type).first);
}

c10::ScalarType parse_dtype(const std::string& name) {
  const std::string bare = name.starts_with(prefix) ? name.substr(prefix.size()) : name;
  const auto& known = c10::getStringToDtypeMap();
  const auto found = known.find(bare);
  if (found == known.end()) {
    throw UsageError("'" + bare + "' is not a tensor type; use one such as float32, int64 or bool");
  }
  return found->second;
}

}  // namespace shardprof
