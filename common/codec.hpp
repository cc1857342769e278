// Messages as bytes. A message is one alternative of a variant, and travels as CBOR: [its index,
// its fields], with each aggregate as the list of its fields.
#pragma once

#include <boost/mp11/algorithm.hpp>
#include <boost/pfr/core.hpp>
#include <nlohmann/json.hpp>
#include <span>
#include <variant>

#include "common/error.hpp"
#include "common/fields.hpp"
#include "common/shared_memory.hpp"

namespace shardprof::codec {

using nlohmann::json;

inline Error damaged(const std::string& how) {
  return Error{"a message from the other process is damaged: " + how};
}

template <typename T>
json pack(const T& value) {
  json tree = json::array();
  if constexpr (std::is_same_v<T, Bytes>) {
    tree = json::binary(value);
  } else if constexpr (is_a<T, std::vector>) {
    for (const auto& item : value) tree.push_back(pack(item));
  } else if constexpr (is_a<T, std::optional>) {
    if (value) tree.push_back(pack(*value));
  } else if constexpr (std::is_aggregate_v<T>) {
    boost::pfr::for_each_field(value, [&](const auto& field) { tree.push_back(pack(field)); });
  } else {
    tree = value;
  }
  return tree;
}

template <typename T>
void unpack(const json& tree, T& value) {
  if constexpr (std::is_same_v<T, Bytes>) {
    value = tree.get_binary();
  } else if constexpr (is_a<T, std::vector>) {
    for (const json& item : tree.get_ref<const json::array_t&>()) {
      unpack(item, value.emplace_back());
    }
  } else if constexpr (is_a<T, std::optional>) {
    if (!tree.empty()) unpack(tree.at(0), value.emplace());
  } else if constexpr (std::is_aggregate_v<T>) {
    boost::pfr::for_each_field(value,
                               [&](auto& field, std::size_t i) { unpack(tree.at(i), field); });
  } else {
    // The library would cast a float to an integer, whatever its size.
    if (tree.is_number_float() && !std::is_floating_point_v<T>) throw damaged("a misplaced float");
    tree.get_to(value);
  }
}

template <typename Message>
Bytes encode(const Message& message) {
  json fields = std::visit([](const auto& body) { return pack(body); }, message);
  return json::to_cbor(json::array({message.index(), std::move(fields)}));
}

/// Throws `Error` on anything that `encode` did not write.
template <typename Message>
Message decode(std::span<const std::byte> bytes) {
  constexpr std::size_t kinds = std::variant_size_v<Message>;
  try {
    const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
    const json tree = json::from_cbor(first, first + bytes.size());
    std::size_t kind = 0;
    unpack(tree.at(0), kind);
    if (kind >= kinds) throw damaged("an unknown kind");
    Message message;
    boost::mp11::mp_with_index<kinds>(kind, [&](auto index) {
      unpack(tree.at(1), message.template emplace<decltype(index)::value>());
    });
    return message;
  } catch (const json::exception& error) {
    throw damaged(error.what());
  }
}

}  // namespace shardprof::codec
