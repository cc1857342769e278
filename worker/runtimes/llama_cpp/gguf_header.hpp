// The header of a GGUF file: its keys, and where its tensors lie.
//
// ggml's own reader and writer give and take its structs, to which the worker has no tie. The
// file's format is versioned and steady, so it is read here. Values stay as the bytes that they
// were.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof::llama {

struct GgufTensor {
  std::string name;
  Shape sizes;  // The first is the length of a row.
  std::uint32_t type = 0;
  std::uint64_t offset_bytes = 0;  // It counts from the start of the data.

  /// llama.cpp must know the type.
  std::uint64_t bytes() const;
};

class GgufHeader {
 public:
  /// It throws if the file is truncated or damaged.
  static GgufHeader read(const std::filesystem::path& path);
  /// Returns it as a file starts, with each tensor after the one before it.
  std::string lay_out();

  bool has(const std::string& key) const { return find(key) != nullptr; }
  /// It is 0 unless the key has a whole number or a truth value.
  std::int64_t count(const std::string& key) const;
  /// It is empty unless the key has a text.
  std::string text(const std::string& key) const;
  /// Returns the bytes of each entry, or none unless the key has a list of numbers.
  std::vector<std::string> entries(const std::string& key) const;
  std::vector<std::string> keys() const;

  void set_count(const std::string& key, std::uint32_t count);
  void set_text(const std::string& key, const std::string& text);
  /// The key must have a list of numbers of that size already.
  void set_entries(const std::string& key, const std::vector<std::string>& entries);
  void erase(const std::string& key);

  std::vector<GgufTensor> tensors;
  std::uint64_t data_offset_bytes = 0;

 private:
  struct Value {
    std::string key;
    std::uint32_t type = 0;
    std::string bytes;
  };
  const Value* find(const std::string& key) const;
  void set(Value value);
  std::uint64_t aligned(std::uint64_t bytes) const;

  std::vector<Value> values_;
};

}  // namespace shardprof::llama
