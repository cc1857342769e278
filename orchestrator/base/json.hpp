#pragma once

#include <nlohmann/json.hpp>

namespace shardprof {

using Json = nlohmann::ordered_json;

/// Bytes that are not UTF-8 are replaced, and a number that is not finite becomes null.
inline std::string json_text(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace shardprof
