// A YAML document as a plain tree that keeps the order of keys and the line of each value.
//
// libyaml parses, as it is several times as fast as yaml-cpp, which emits. yaml-cpp's own tree is
// not used: it takes 600 bytes a number, and it forgets whether a scalar was quoted, which decides
// whether `yes` or `1.0` is text to other readers.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "common/error.hpp"

namespace shardprof::yaml {

/// Something wrong within a document. The reader of the file adds its name.
class BadValue : public Error {
 public:
  BadValue(int line, const std::string& cause)
      : Error(line > 0 ? "line " + std::to_string(line) + ": " + cause : cause) {}
};

struct Node {
  /// `plain` is an unquoted scalar, whose type each reader infers; `text` is always a string.
  enum class Kind : std::uint8_t { null, plain, text, list, map };

  Kind kind = Kind::null;
  bool plain_key = false;
  bool is_aliased = false;       // at the top level: an alias refers to it, or into it
  bool has_stray_bytes = false;  // the file has it in another encoding than UTF-8
  int line = 0;
  std::string key;  // under which its parent holds it
  std::string scalar;
  std::vector<Node> items;

  bool is_scalar() const { return kind == Kind::plain || kind == Kind::text; }

  // Reading. Each throws `BadValue` if the node is not what is asked for. Quoted numbers count as
  // numbers, and null as an empty list or map.
  const std::vector<Node>& as_list() const;
  const std::vector<Node>& as_map() const;
  const std::string& as_text() const;
  /// A file's name may be in any encoding.
  const std::string& as_path() const;
  bool as_bool() const;
  std::int64_t as_int(std::int64_t min,
                      std::int64_t max = std::numeric_limits<std::int64_t>::max()) const;
  /// Finite and not negative, as every quantity in our files is.
  double as_quantity() const;
  /// Null if the key is absent or has no value.
  const Node* find(std::string_view name) const;
  const Node& at(std::string_view name) const;
  /// A null node if the key is absent.
  const Node& section(std::string_view name) const;
  std::string text_or(std::string_view name, const std::string& fallback) const;
  /// Also one that has no value.
  const Node* entry(std::string_view name) const;
  /// The same, but it throws if it has none.
  const Node* find_filled(std::string_view name) const;
  [[noreturn]] void reject(const std::string& expected) const;
  [[noreturn]] void reject_blank() const;

  // Writing. `set` keeps the place of a key that exists, and makes a null node a map.
  Node& set(const std::string& name, Node value);
  Node& set(int number, Node value);
  void erase(std::string_view name);
  /// Takes all of `other`'s keys, or only those that this map lacks.
  void update(const Node& other);
  void fill_from(const Node& other);
};

Node text(std::string value);
Node integer(std::int64_t value);
/// Spelled so that YAML 1.1 readers such as PyYAML take it for a float: `1.0e-05`, not `1e-05`.
Node number(double value);
Node boolean(bool value);
Node list();
Node map();

template <typename Range, typename ToNode>
Node list_of(const Range& values, ToNode to_node) {
  Node node = list();
  for (const auto& value : values) node.items.push_back(to_node(value));
  return node;
}

template <typename FromNode>
auto read_list(const Node& node, FromNode from_node) {
  std::vector<std::decay_t<decltype(from_node(node))>> values;
  values.reserve(node.as_list().size());
  for (const Node& item : node.as_list()) values.push_back(from_node(item));
  return values;
}

/// A value that is written as on the command line. `parse` throws an `Error` if it is bad.
template <typename Parse>
auto read_typed(const Node& node, Parse parse) {
  const std::string& typed = node.as_text();
  try {
    return parse(typed);
  } catch (const Error& error) {
    throw BadValue(node.line, error.what());
  }
}

/// Throws `BadValue` on bad syntax, a repeated key, or a document past the limits.
Node parse(const std::string& document);
/// The top-level entries that lie wholly within the start of a long document, for refusing one
/// before all of it is parsed. It throws nothing, and is empty for a short document.
Node parse_start(const std::string& document);
/// Text that is not UTF-8, such as a folder's name, is written as `!!binary`.
std::string emit(const Node& root);
/// With every scalar within it as text.
Node as_all_text(Node node);
/// For messages and tables: a scalar as it is, else such as "{a=1, b=2}".
std::string one_line(const Node& node);

/// Runs `read`, and adds the file's name to a `BadValue` that it throws.
template <typename Read>
auto in_file(const std::string& path, Read read) {
  try {
    return read();
  } catch (const BadValue& error) {
    throw Error(path + ": " + error.what());
  }
}

}  // namespace shardprof::yaml

namespace shardprof {

// The YAML files that shardprof writes, and reads back later.
//
// Most prefixes of a YAML file are valid YAML, so a cut one would pass for a whole one with fewer
// rows or a shorter number. Our files therefore open and close with a comment, and one that has
// the first without the second is damaged. Tools that rewrite YAML drop both.

std::string write_document(const yaml::Node& root);

/// The top-level map. Throws `BadValue` if the text is empty, cut short, or has a `format_version`
/// above `newest_version`.
yaml::Node read_document(const std::string& text, int newest_version);

}  // namespace shardprof
