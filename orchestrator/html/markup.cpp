#include "orchestrator/html/markup.hpp"

#include <fmt/format.h>

#include "orchestrator/terminal/style.hpp"

namespace shardprof::html {

Markup::Markup(const std::string& text) {
  for (const char c : printable(text)) {
    switch (c) {
      case '&':
        source_ += "&amp;";
        break;
      case '<':
        source_ += "&lt;";
        break;
      case '>':
        source_ += "&gt;";
        break;
      case '"':
        source_ += "&quot;";
        break;
      default:
        source_ += c;
    }
  }
}

Markup Markup::trusted(std::string source) {
  Markup markup;
  markup.source_ = std::move(source);
  return markup;
}

Markup& Markup::operator+=(const Markup& more) {
  source_ += more.source_;
  return *this;
}

Markup operator+(Markup first, const Markup& second) {
  first += second;
  return first;
}

Markup element(const char* tag, const Markup& content, const Attributes& attributes) {
  std::string start = tag;
  for (const auto& [name, value] : attributes) {
    if (!value.empty()) start += fmt::format(" {}=\"{}\"", name, Markup(value).source());
  }
  return Markup::trusted(fmt::format("<{}>{}</{}>", start, content.source(), tag));
}

Markup table(const std::vector<std::string>& titles, const std::vector<std::vector<Markup>>& rows) {
  if (rows.empty()) return {};
  const auto look = [&](std::size_t column) -> Attributes {
    return {{"class", titles.at(column).starts_with('>') ? "number" : ""}};
  };
  Markup heading;
  for (std::size_t i = 0; i < titles.size(); ++i) {
    heading += element("th", titles[i].substr(titles[i].starts_with('>') ? 1 : 0), look(i));
  }
  Markup body;
  for (const std::vector<Markup>& row : rows) {
    Markup cells;
    for (std::size_t i = 0; i < row.size(); ++i) cells += element("td", row[i], look(i));
    body += element("tr", cells) + Markup::trusted("\n");
  }
  return element(
      "div", element("table", element("thead", element("tr", heading)) + element("tbody", body)),
      {{"class", "scroll"}});
}

Markup section(const std::string& title, const std::string& caption, const Markup& content) {
  if (content.empty()) return {};
  const Markup note = caption.empty() ? Markup() : element("p", caption);
  return element("section", element("h2", title) + note + content) + Markup::trusted("\n");
}

Markup details(const std::string& summary, const Markup& content) {
  return element("details", element("summary", summary) + content);
}

}  // namespace shardprof::html
