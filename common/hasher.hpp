#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace shardprof {

/// XXH3-128 of a sequence of fields. It tells contents apart; it does not resist forgery.
class Hasher {
 public:
  Hasher();
  ~Hasher();

  /// The field's length is hashed too, so ("ab", "c") differs from ("a", "bc").
  void add(std::string_view field);
  std::string hex() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

std::string hash_of(std::string_view field);

}  // namespace shardprof
