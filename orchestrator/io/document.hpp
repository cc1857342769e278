// The YAML files that shardprof writes, and reads back later.
//
// Most prefixes of a YAML file are valid YAML, so a cut one would pass for a whole one with fewer
// rows or a shorter number. Our files therefore open and close with a comment, and one that has
// the first without the second is damaged. Tools that rewrite YAML drop both.
#pragma once

#include <string>

#include "orchestrator/io/yaml.hpp"

namespace shardprof {

std::string write_document(const yaml::Node& root);

/// The top-level map. Throws `BadValue` if the text is empty, cut short, or has a `format_version`
/// above `newest_version`.
yaml::Node read_document(const std::string& text, int newest_version);

}  // namespace shardprof
