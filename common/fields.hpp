// How a struct that is stored in a file lists its fields.
//
// It has a static `fields()`, which gives them in the file's order. Reading, writing, the CSV form
// and checks for unknown keys all follow that list; see orchestrator/base/stored.hpp. If the file
// has keys among them that the struct's reader deals with, a static `more_keys` lists those.
#pragma once

#include <cstdint>
#include <limits>
#include <tuple>

namespace shardprof {

namespace yaml {
struct Node;
}

/// What a text must be.
enum class Spelling { any, dtype, path, word };

template <typename Owner, typename Value>
struct Field {
  enum class Presence { required, always, optional };

  const char* key = nullptr;
  Value Owner::* member = nullptr;
  Presence presence = Presence::optional;
  std::int64_t least = 0;
  std::int64_t most = std::numeric_limits<std::int64_t>::max();
  int decimals = -1;
  Spelling spelling = Spelling::any;
  const char* words = nullptr;
  bool (*is_omitted)(const Owner&) = nullptr;
  Value (*read)(const yaml::Node&) = nullptr;
  yaml::Node (*write)(const Value&) = nullptr;
  const char* conflict_name = nullptr;
  bool changes_times = false;

  /// For a whole number.
  constexpr Field within(std::int64_t low, std::int64_t high) const {
    return with(&Field::least, low).with(&Field::most, high);
  }
  /// For a floating-point number. With no decimals it is written as a whole one.
  constexpr Field rounded(int count) const { return with(&Field::decimals, count); }
  constexpr Field dtype() const { return with(&Field::spelling, Spelling::dtype); }
  constexpr Field path() const { return with(&Field::spelling, Spelling::path); }
  /// For a text, the only values, with spaces between them. For a `Recorded` number, the word that
  /// may stand in its place.
  constexpr Field one_of(const char* list) const {
    return with(&Field::spelling, Spelling::word).with(&Field::words, list);
  }
  constexpr Field unless(decltype(is_omitted) test) const { return with(&Field::is_omitted, test); }
  /// For a value that is not spelled as others of its type are.
  constexpr Field spelled(decltype(read) reader, decltype(write) writer) const {
    return with(&Field::read, reader).with(&Field::write, writer);
  }
  /// Results that differ in it cannot share a file. Messages call it by that name.
  constexpr Field must_match(const char* name) const { return with(&Field::conflict_name, name); }
  /// Results that differ in it can, with a warning.
  constexpr Field may_change_times() const { return with(&Field::changes_times, true); }

  template <typename Option>
  constexpr Field with(Option Field::* option, Option value) const {
    Field copy = *this;
    copy.*option = value;
    return copy;
  }
};

/// A member whose own keys stand among its owner's. If it is a `std::optional`, it is there when
/// its first required key is.
template <typename Owner, typename Value>
struct InlinedField {
  Value Owner::* member;
};

namespace field {

/// A file must have it.
template <typename Owner, typename Value>
constexpr Field<Owner, Value> required(const char* key, Value Owner::* member) {
  return {key, member, Field<Owner, Value>::Presence::required};
}

/// It is always written, but a file may lack it.
template <typename Owner, typename Value>
constexpr Field<Owner, Value> always(const char* key, Value Owner::* member) {
  return {key, member, Field<Owner, Value>::Presence::always};
}

/// It is left out when it is empty, zero or false.
template <typename Owner, typename Value>
constexpr Field<Owner, Value> optional(const char* key, Value Owner::* member) {
  return {key, member};
}

template <typename Owner, typename Value>
constexpr InlinedField<Owner, Value> inlined(Value Owner::* member) {
  return {member};
}

}  // namespace field

template <typename T>
concept Stored = requires { T::fields(); };

template <Stored T, typename Visit>
void for_each_field(const Visit& visit) {
  std::apply([&](const auto&... each) { (visit(each), ...); }, T::fields());
}

template <typename T, template <typename...> typename Template>
constexpr bool is_a = false;
template <template <typename...> typename Template, typename... Arguments>
constexpr bool is_a<Template<Arguments...>, Template> = true;

}  // namespace shardprof
