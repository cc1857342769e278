#include <algorithm>
#include <bit>
#include <fmt/format.h>
#include <map>
#include <optional>
#include <regex>
#include <set>
#include <sstream>
#include <string>
#include <yaml-cpp/binary.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/base/yaml.hpp"

namespace shardprof::yaml {
namespace {

using Kind = Node::Kind;

BadValue too_deep(int line) {
  return {line, fmt::format("nested more than {} deep, which is the limit", limits::yaml_depth)};
}

BadValue too_many_values(int line) {
  return {line, fmt::format("more than the limit of {} values", limits::yaml_values)};
}

/// How much a tree holds.
struct Extent {
  std::uint64_t values = 0;
  std::uint64_t bytes = 0;
  std::uint64_t depth = 0;
};

Extent extent_of(const Node& node) {
  Extent extent{1, node.key.size() + node.scalar.size(), 0};
  for (const Node& item : node.items) {
    const Extent inner = extent_of(item);
    extent = {extent.values + inner.values, extent.bytes + inner.bytes,
              std::max(extent.depth, inner.depth + 1)};
  }
  return extent;
}

/// yaml-cpp turns the escapes \N and \_ into one byte each, where UTF-8 has two.
std::string with_whole_escapes(const std::string& quoted) {
  std::string text;
  int awaited = 0;  // of the character's bytes
  for (const char byte : quoted) {
    if (awaited == 0 && (byte == '\x85' || byte == '\xA0')) text += '\xC2';
    const int ones = std::countl_one(static_cast<unsigned char>(byte));
    awaited = std::max(0, (ones == 1 ? awaited : ones) - 1);
    text += byte;
  }
  return text;
}

Node scalar_node(const std::string& tag, const std::string& value) {
  if (tag.ends_with(":binary")) {
    const std::vector<unsigned char> bytes = YAML::DecodeBase64(value);
    return text({bytes.begin(), bytes.end()});
  }
  Node node = tag == "!" || tag.ends_with(":str") ? text(with_whole_escapes(value))
                                                  : Node{.kind = Kind::plain, .scalar = value};
  node.has_stray_bytes = valid_utf8(node.scalar) != node.scalar;
  return node;
}

class TreeBuilder final : public YAML::EventHandler {
 public:
  Node root;

  /// The top level, as far as it has been read.
  const Node& so_far() const { return open_.empty() ? root : open_.front().node; }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add({.line = mark.line + 1}, anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    Node node = scalar_node(tag, value);
    node.line = mark.line + 1;
    add(std::move(node), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw BadValue(mark.line + 1, "an alias refers to itself");
    check_depth(extent_of(found->second).depth, mark);
    if (owners_.contains(anchor)) aliased_keys_.insert(owners_.at(anchor));
    add(counted_copy(found->second), YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Kind::list, mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Kind::map, mark, anchor);
  }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    Node node;
    YAML::anchor_t anchor = YAML::NullAnchor;
    std::optional<Node> key;  // that waits for its value
    std::set<std::string> keys;
  };

  void check_depth(std::uint64_t more, const YAML::Mark& mark) const {
    if (open_.size() + more > limits::yaml_depth) throw too_deep(mark.line + 1);
  }

  Node counted_copy(const Node& node) {
    const Extent extent = extent_of(node);
    copied_.values += extent.values;
    copied_.bytes += extent.bytes;
    if (copied_.values > limits::alias_values || copied_.bytes > limits::alias_bytes) {
      throw BadValue(node.line, fmt::format("aliases expand to more than {} values or {} bytes",
                                            limits::alias_values, limits::alias_bytes));
    }
    return node;
  }

  void open(Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    check_depth(1, mark);
    open_.push_back({.node = {.kind = kind, .line = mark.line + 1}, .anchor = anchor});
  }

  /// `<<: *other` stands for the keys of `other` that the map lacks.
  static void expand_merge_key(Open& map) {
    Node merged = *std::ranges::find(map.node.items, "<<", &Node::key);
    if (!merged.plain_key) return;
    map.node.erase("<<");
    for (const Node& source : merged.kind == Kind::list ? merged.items : std::vector{merged}) {
      for (const Node& item : source.as_map()) {
        if (map.keys.insert(item.key).second) map.node.items.push_back(item);
      }
    }
  }

  void close() {
    Open closed = std::move(open_.back());
    open_.pop_back();
    if (closed.keys.contains("<<")) expand_merge_key(closed);
    add(std::move(closed.node), closed.anchor);
  }

  void add(Node node, YAML::anchor_t anchor) {
    if (++values_ > limits::yaml_values) throw too_many_values(node.line);
    if (anchor != YAML::NullAnchor) {
      anchors_[anchor] = counted_copy(node);
      if (!open_.empty() && open_.front().key) owners_[anchor] = open_.front().key->scalar;
    }
    if (open_.empty()) {
      for (Node& item : node.items) item.is_aliased = aliased_keys_.contains(item.key);
      root = std::move(node);
    } else if (open_.back().node.kind == Kind::list) {
      open_.back().node.items.push_back(std::move(node));
    } else {
      add_to_map(open_.back(), std::move(node));
    }
  }

  static void add_to_map(Open& parent, Node node) {
    if (!parent.key) {
      if (!node.is_scalar()) node.reject("a name as the key");
      if (!parent.keys.insert(node.scalar).second) {
        throw BadValue(node.line, "the key " + node.scalar + " is given twice");
      }
      parent.key = std::move(node);
      return;
    }
    node.key = std::move(parent.key->scalar);
    node.plain_key = parent.key->kind == Kind::plain;
    node.line = parent.key->line;
    parent.key.reset();
    // Within braces, `time: 0,25` is a time of 0 and then a key 25 with no value.
    if (node.kind == Kind::null && node.plain_key && parse_number(node.key) &&
        !parent.node.items.empty() && parse_integer(parent.node.items.back().scalar)) {
      Node number = parent.node.items.back();
      number.scalar += "," + node.key;
      number.reject("a number with a decimal point");
    }
    parent.node.items.push_back(std::move(node));
  }

  std::vector<Open> open_;
  std::map<YAML::anchor_t, Node> anchors_;
  std::map<YAML::anchor_t, std::string> owners_;  // the top-level key that each is under
  std::set<std::string> aliased_keys_;
  std::uint64_t values_ = 0;
  Extent copied_;
};

/// yaml-cpp may scan a whole document before it reports any of it, so a rough count comes first.
/// Brackets within text count too, hence the slack.
void refuse_if_far_past_limits(const std::string& document) {
  constexpr std::uint64_t slack = 100;
  std::uint64_t separators = 0;
  std::uint64_t depth = 0;
  for (const char c : document) {
    if (c == ',' || c == '\n' || c == '[' || c == '{' || c == '?' || c == ':') ++separators;
    if (c == '[' || c == '{') ++depth;
    if ((c == ']' || c == '}') && depth > 0) --depth;
    if (depth > slack * limits::yaml_depth) throw too_deep(0);
  }
  if (separators > limits::yaml_values) throw too_many_values(0);
}

/// The parser's own words rarely name a cause, least of all one that cannot be seen.
BadValue syntax_error(const YAML::Exception& error, const std::string& document) {
  std::istringstream stream(document);
  std::string line;
  std::string hint;
  for (int number = 0; number <= error.mark.line && std::getline(stream, line); ++number) {
    if (number + 1 < error.mark.line) continue;  // a fault often shows only on the next line
    if (line.starts_with('\t')) hint = "; indent with spaces, not tabs";
    if (line.find(":\u00A0") != std::string::npos) hint = "; a no-break space follows a colon";
    if (line.starts_with("```")) hint = "; remove the ``` lines";
  }
  return {error.mark.line + 1, "not valid YAML: " + error.msg + hint};
}

/// JSON spells a character beyond 16 bits as two escapes, which are not valid in YAML.
std::string without_surrogates(const std::string& document) {
  static const std::regex escape(
      R"((\\u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2})|\\\\)");
  std::string text;
  auto rest = document.begin();
  for (std::smatch found; std::regex_search(rest, document.end(), found, escape);
       rest = found[0].second) {
    text.append(rest, found[0].first);
    text +=
        found[1].matched ? Json::parse('"' + found.str() + '"').get<std::string>() : found.str();
  }
  return text.append(rest, document.end());
}

}  // namespace

Node parse(const std::string& document) {
  refuse_if_far_past_limits(document);
  std::string text = document;
  // yaml-cpp does not know lines that end in a carriage return alone.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream stream(text);
  TreeBuilder first;
  TreeBuilder second;
  try {
    YAML::Parser parser(stream);
    parser.HandleNextDocument(first);
    parser.HandleNextDocument(second);
  } catch (const YAML::Exception& error) {
    if (error.msg.starts_with(YAML::ErrorMsg::INVALID_UNICODE)) {
      if (const std::string joined = without_surrogates(text); joined != text) return parse(joined);
    }
    throw syntax_error(error, text);
  }
  if (second.root.kind != Kind::null) {
    throw BadValue(second.root.line, "a second document starts here; a file holds one");
  }
  return std::move(first.root);
}

Node parse_start(const std::string& document) {
  constexpr std::size_t start_bytes = 1 << 16;
  if (document.size() <= start_bytes) return {};
  std::istringstream stream(document.substr(0, start_bytes));
  TreeBuilder builder;
  try {
    YAML::Parser(stream).HandleNextDocument(builder);
    if (!builder.root.items.empty()) builder.root.items.pop_back();  // it may be cut short
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): `parse` will explain it
  }
  return builder.so_far().kind == Kind::map ? builder.so_far() : Node();
}

}  // namespace shardprof::yaml
