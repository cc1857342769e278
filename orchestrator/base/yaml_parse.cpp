#include <algorithm>
#include <fmt/format.h>
#include <map>
#include <memory>
#include <optional>
#include <regex>
#include <set>
#include <sstream>
#include <string>
#include <yaml-cpp/binary.h>
#include <yaml.h>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/base/yaml.hpp"

namespace shardprof::yaml {
namespace {

using Kind = Node::Kind;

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

// libyaml refuses a whole file for one control character, or one comment that is not UTF-8. So
// every byte but those of printable ASCII reaches it as a private character, and a scalar gets them
// back.
constexpr std::string_view private_prefix = "\xF4\x8F";

/// Whether the line has only the dash of a list's item before that place.
bool follows_dash(std::string_view document, std::size_t at) {
  if (document[at - 1] != '-') return false;
  const std::size_t before = document.substr(0, at - 1).find_last_not_of(' ');
  return before == std::string_view::npos || document[before] == '\n';
}

std::string with_private_characters(std::string_view document) {
  if (document.starts_with("\xFF\xFE") || document.starts_with("\xFE\xFF"))
    return std::string(document);
  if (document.starts_with("\uFEFF")) document.remove_prefix(3);
  std::string text;
  text.reserve(document.size());
  for (std::size_t at = 0; at < document.size(); ++at) {
    const auto byte = static_cast<unsigned char>(document[at]);
    if (byte == '\t' && (at == 0 || document[at - 1] == '\n' || document[at - 1] == ' ')) {
      // It also refuses a tab on a line that has nothing else, or only a comment.
      const std::size_t next = std::min(document.find_first_not_of(" \t", at), document.size());
      const bool is_blank = next == document.size() || document[next] == '\n' ||
                            document[next] == '\r' ||
                            (document[next] == '#' && (at == 0 || document[at - 1] == '\n'));
      text += is_blank ? std::string(next - at, ' ') : std::string(document.substr(at, next - at));
      at = next - 1;
    } else if (byte == '\t' && follows_dash(document, at)) {
      text += ' ';
    } else if ((byte >= ' ' && byte <= '~') || byte == '\n' || byte == '\r' || byte == '\t') {
      text += document[at];
    } else {
      text += private_prefix;
      text += {static_cast<char>(0xB8 + (byte >> 6)), static_cast<char>(0x80 + (byte & 0x3F))};
    }
  }
  return text;
}

std::string as_written(const yaml_char_t* bytes, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(bytes), size);
  std::string own;
  own.reserve(size);
  for (std::size_t at = 0; at < size; ++at) {
    if (text.substr(at).starts_with(private_prefix) && (bytes[at + 2] & 0xFC) == 0xB8) {
      own += static_cast<char>((bytes[at + 2] & 3) << 6 | (bytes[at + 3] & 0x3F));
      at += 3;
    } else {
      own += text[at];
    }
  }
  return own;
}

std::string name_of(const yaml_char_t* name) {
  return name != nullptr ? reinterpret_cast<const char*>(name) : "";
}

Node scalar_node(const yaml_event_t& event) {
  const auto& scalar = event.data.scalar;
  const std::string tag = name_of(scalar.tag);
  Node node = text(as_written(scalar.value, scalar.length));
  const std::string& value = node.scalar;
  if (tag.ends_with(":binary")) {
    const std::vector<unsigned char> bytes = YAML::DecodeBase64(value);
    return text({bytes.begin(), bytes.end()});
  }
  const bool is_plain = tag.empty() && scalar.style == YAML_PLAIN_SCALAR_STYLE;
  if (is_plain &&
      (value.empty() || value == "~" || value == "null" || value == "Null" || value == "NULL"))
    return {};
  if (is_plain || (!tag.empty() && tag != "!" && !tag.ends_with(":str"))) node.kind = Kind::plain;
  node.has_stray_bytes = value.size() != scalar.length && valid_utf8(value) != value;
  return node;
}

class TreeBuilder {
 public:
  Node root;

  /// The top level, as far as it has been read.
  const Node& so_far() const { return open_.empty() ? root : open_.front().node; }

  void take(const yaml_event_t& event) {
    const int line = static_cast<int>(event.start_mark.line) + 1;
    if (event.type == YAML_SCALAR_EVENT) {
      Node node = scalar_node(event);
      node.line = line;
      add(std::move(node), name_of(event.data.scalar.anchor));
    } else if (event.type == YAML_ALIAS_EVENT) {
      add_alias(name_of(event.data.alias.anchor), line);
    } else if (event.type == YAML_SEQUENCE_START_EVENT) {
      open(Kind::list, line, name_of(event.data.sequence_start.anchor));
    } else if (event.type == YAML_MAPPING_START_EVENT) {
      open(Kind::map, line, name_of(event.data.mapping_start.anchor));
    } else if (event.type == YAML_SEQUENCE_END_EVENT || event.type == YAML_MAPPING_END_EVENT) {
      close();
    }
  }

 private:
  struct Open {
    Node node;
    std::string anchor;
    std::optional<Node> key;  // that waits for its value
    std::set<std::string> keys;
  };

  void check_depth(std::uint64_t more, int line) const {
    if (open_.size() + more <= limits::yaml_depth) return;
    throw BadValue(line,
                   fmt::format("nested more than {} deep, which is the limit", limits::yaml_depth));
  }

  void add_alias(const std::string& anchor, int line) {
    if (std::ranges::count(open_, anchor, &Open::anchor) > 0)
      throw BadValue(line, "an alias refers to itself");
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end())
      throw BadValue(line, "not valid YAML: no anchor is named " + anchor);
    check_depth(extent_of(found->second).depth, line);
    if (owners_.contains(anchor)) aliased_keys_.insert(owners_.at(anchor));
    add(counted_copy(found->second), "");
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

  void open(Kind kind, int line, std::string anchor) {
    check_depth(1, line);
    open_.push_back({.node = {.kind = kind, .line = line}, .anchor = std::move(anchor)});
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

  void add(Node node, const std::string& anchor) {
    if (++values_ > limits::yaml_values)
      throw BadValue(node.line,
                     fmt::format("more than the limit of {} values", limits::yaml_values));
    if (!anchor.empty()) {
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
  std::map<std::string, Node> anchors_;
  std::map<std::string, std::string> owners_;  // the top-level key that each is under
  std::set<std::string> aliased_keys_;
  std::uint64_t values_ = 0;
  Extent copied_;
};

/// A rough count refuses a document that is far too large before its values take any memory.
void refuse_if_far_past_limits(const std::string& document) {
  const auto separates = [](char c) { return c == ',' || c == '\n' || c == ':'; };
  if (std::cmp_greater(std::ranges::count_if(document, separates), limits::yaml_values))
    throw BadValue(0, fmt::format("more than the limit of {} values", limits::yaml_values));
}

/// The parser's own words rarely name a cause, least of all one that cannot be seen.
BadValue syntax_error(const yaml_parser_t& parser, const std::string& document) {
  const auto at = static_cast<int>(parser.problem_mark.line);
  std::istringstream stream(document);
  std::string line;
  std::string hint;
  for (int number = 0; number <= at && std::getline(stream, line); ++number) {
    if (number + 1 < at) continue;  // a fault often shows only on the next line
    if (line.starts_with('\t')) hint = "; indent with spaces, not tabs";
    if (line.find(":\u00A0") != std::string::npos) hint = "; a no-break space follows a colon";
    if (line.starts_with("```")) hint = "; remove the ``` lines";
  }
  const std::string context =
      parser.context != nullptr
          ? fmt::format(" {} from line {}", parser.context, parser.context_mark.line + 1)
          : "";
  return {at + 1, fmt::format("not valid YAML: {}{}{}",
                              parser.problem != nullptr ? parser.problem : "", context, hint)};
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

/// Gives `builder` the first document.
void read_into(TreeBuilder& builder, const std::string& document) {
  const std::string text = with_private_characters(document);
  yaml_parser_t parser;
  yaml_parser_initialize(&parser);
  const std::unique_ptr<yaml_parser_t, decltype(&yaml_parser_delete)> owner(&parser,
                                                                            yaml_parser_delete);
  yaml_parser_set_input_string(&parser, reinterpret_cast<const unsigned char*>(text.data()),
                               text.size());
  TreeBuilder later;
  for (TreeBuilder* current = &builder;;) {
    yaml_event_t event;
    if (yaml_parser_parse(&parser, &event) == 0) throw syntax_error(parser, document);
    const std::unique_ptr<yaml_event_t, decltype(&yaml_event_delete)> held(&event,
                                                                           yaml_event_delete);
    if (event.type == YAML_STREAM_END_EVENT) return;
    current->take(event);
    if (event.type != YAML_DOCUMENT_END_EVENT) continue;
    if (later.root.kind != Kind::null)
      throw BadValue(later.root.line, "a second document starts here; a file holds one");
    current = &later;
  }
}

}  // namespace

Node parse(const std::string& document) {
  refuse_if_far_past_limits(document);
  TreeBuilder builder;
  try {
    read_into(builder, document);
  } catch (const BadValue& error) {
    if (std::string_view(error.what()).find("invalid Unicode") == std::string::npos) throw;
    if (const std::string joined = without_surrogates(document); joined != document)
      return parse(joined);
    throw;
  }
  return std::move(builder.root);
}

Node parse_start(const std::string& document) {
  constexpr std::size_t start_bytes = 1 << 16;
  if (document.size() <= start_bytes) return {};
  TreeBuilder builder;
  try {
    read_into(builder, document.substr(0, start_bytes));
    if (!builder.root.items.empty()) builder.root.items.pop_back();  // it may be cut short
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): `parse` will explain it
  }
  return builder.so_far().kind == Kind::map ? builder.so_far() : Node();
}

}  // namespace shardprof::yaml
