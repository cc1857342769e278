#include "orchestrator/terminal/table.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace shardprof {
namespace {

/// In terminal cells, which fmt counts when it pads: two for a CJK character.
std::size_t display_width(const std::string& text) {
  const std::size_t ample = 2 * text.size();
  return ample - (fmt::format("{:<{}}", text, ample).size() - text.size());
}

}  // namespace

std::string Table::render(const Style& style) const {
  std::vector<std::string> titles;
  std::vector<std::size_t> widths;
  for (const Column& column : columns_) {
    titles.push_back(column.title);
    widths.push_back(column.optional ? 0 : column.title.size());
  }
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      if (row[i].empty()) continue;
      widths.at(i) = std::max({widths.at(i), titles.at(i).size(), display_width(row[i])});
    }
  }
  const auto line = [&](const std::vector<std::string>& cells, bool paint) {
    std::string text;
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (columns_[i].optional && widths[i] == 0) continue;
      const Look look = columns_[i].look;
      const std::string cell = look == Look::number
                                   ? fmt::format("{:>{}}", printable(cells[i]), widths[i])
                                   : fmt::format("{:<{}}", printable(cells[i]), widths[i]);
      text += (paint && look == Look::bar ? style.cyan(cell) : cell) + "  ";
    }
    return text.erase(text.find_last_not_of(' ') + 1);
  };
  std::string text = style.bold(line(titles, false)) + "\n";
  for (const auto& row : rows_) text += line(row, true) + "\n";
  return text;
}

}  // namespace shardprof
