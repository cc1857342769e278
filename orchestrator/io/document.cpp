#include "orchestrator/io/document.hpp"

#include <fmt/format.h>

namespace shardprof {
namespace {

constexpr std::string_view opening =
    "# Written by shardprof. It is whole if its closing comment is.";
constexpr std::string_view closing = "# End of shardprof file.";

}  // namespace

std::string write_document(const yaml::Node& root) {
  return fmt::format("{}\n{}{}\n", opening, yaml::emit(root), closing);
}

yaml::Node read_document(const std::string& text, int newest_version) {
  if (text.find(opening) != std::string::npos && text.find(closing) == std::string::npos) {
    throw yaml::BadValue(0, fmt::format("the file is damaged: it is cut short. To keep its whole "
                                        "entries, delete the last one and add the line '{}'",
                                        closing));
  }
  yaml::Node root = yaml::parse(text);
  if (root.as_map().empty()) throw yaml::BadValue(0, "the file is empty or damaged");
  if (const yaml::Node* version = root.find("format_version")) {
    if (version->as_int(1) > newest_version) {
      throw yaml::BadValue(version->line,
                           fmt::format("format_version {} is newer than this shardprof reads ({}); "
                                       "upgrade shardprof",
                                       version->scalar, newest_version));
    }
  }
  return root;
}

}  // namespace shardprof
