#pragma once

#include <string>
#include <vector>

#include "orchestrator/terminal/style.hpp"

namespace shardprof {

/// Text in aligned columns.
class Table {
 public:
  enum class Look { text, number, bar };
  struct Column {
    std::string title;
    Look look = Look::text;
    bool optional = false;
  };

  /// For `optional`: the column is left out if it has nothing in it.
  static constexpr bool unless_empty = true;

  explicit Table(std::vector<Column> columns) : columns_(std::move(columns)) {}

  void add(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }
  std::string render(const Style& style) const;
  std::string render_unless_empty(const Style& style) const {
    return rows_.empty() ? "" : render(style);
  }

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace shardprof
