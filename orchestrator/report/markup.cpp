#include "orchestrator/report/markup.hpp"

#include <algorithm>
#include <cmath>
#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/base/terminal.hpp"
#include "orchestrator/base/units.hpp"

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

Markup folded_if_long(const std::string& noun, const std::vector<std::string>& titles,
                      const Lines& lines) {
  constexpr std::size_t most_open = 12;
  if (lines.size() <= most_open) return table(titles, lines);
  return details(counted(std::ssize(lines), noun), table(titles, lines));
}

Markup tile(const std::string& figure, const std::string& meaning) {
  return element("div", element("b", figure) + meaning);
}

Markup preformatted(const std::string& text, const char* look) {
  Markup lines;
  for (const std::string& line : split(text.substr(0, text.find_last_not_of('\n') + 1), '\n'))
    lines += Markup::trusted(lines.empty() ? "" : "\n") + line;
  return text.empty() ? Markup() : element("pre", lines, {{"class", look}});
}

namespace {

constexpr double width = 1040;
constexpr double left = 72;
constexpr double right = 24;
constexpr double top = 22;
constexpr double bottom = 26;
constexpr double letter_width = 7;

std::string number(double value) { return fmt::format("{:.2f}", value); }

/// 1, 2 or 5 times a power of ten, for at most that many steps.
double tick_step(const Axis& axis, int most) {
  const double rough = (axis.high - axis.low) / most;
  const double power = std::pow(10, std::floor(std::log10(rough)));
  double step = 10 * power;
  for (const double factor : {5, 2, 1}) {
    if (factor * power >= rough) step = factor * power;
  }
  return axis.is_whole ? std::max(step, 1.0) : step;
}

std::vector<double> ticks_of(const Axis& axis, int most) {
  const double step = tick_step(axis, most);
  std::vector<double> ticks;
  for (int i = 0; i <= most; ++i) {
    const double tick = (std::ceil(axis.low / step) + i) * step;
    if (tick <= axis.high) ticks.push_back(tick);
  }
  return ticks;
}

Axis with_room(Axis axis) {
  if (!std::isfinite(axis.high) || axis.high <= axis.low) axis.high = axis.low + 1;
  return axis;
}

Markup rectangle(double x, double y, double across, double down, const char* look,
                 const std::string& tip) {
  return element("rect", tip.empty() ? Markup() : element("title", tip),
                 {{"class", look},
                  {"x", number(x)},
                  {"y", number(y)},
                  {"width", number(across)},
                  {"height", number(down)}});
}

Markup text_at(double x, double y, const char* anchor, const std::string& text) {
  return element("text", text, {{"x", number(x)}, {"y", number(y)}, {"text-anchor", anchor}});
}

}  // namespace

Plot::Plot(std::string title, Axis x, Axis y, double height)
    : title_(std::move(title)), x_(with_room(x)), y_(with_room(y)), height_(height) {}

double Plot::across(double x) const {
  return left + (width - left - right) * std::clamp((x - x_.low) / (x_.high - x_.low), 0.0, 1.0);
}

double Plot::down(double y) const {
  const double share = std::clamp((y - y_.low) / (y_.high - y_.low), 0.0, 1.0);
  return height_ - bottom - (height_ - top - bottom) * share;
}

void Plot::bar(double x, double from, double to, const char* look, const std::string& tip) {
  constexpr double least_for_gap = 4;
  constexpr double widest = 64;
  const double room = across(x + 0.5) - across(x - 0.5);
  // Bars narrower than a pixel would fade, and one that stands out would be missed.
  const double size = room < least_for_gap ? std::max(room, 1.2) : std::min(0.78 * room, widest);
  marks_ += rectangle(across(x) - size / 2, down(to), size, down(from) - down(to), look, tip);
}

void Plot::box(Point low, Point high, const char* look, const std::string& tip) {
  constexpr double least_for_gap = 4;
  const double size = across(high.x) - across(low.x);
  marks_ += rectangle(across(low.x), down(high.y), size < least_for_gap ? size : size - 1,
                      down(low.y) - down(high.y), look, tip);
}

void Plot::whisker(double x, double from, double to) {
  const double room = across(x + 0.5) - across(x - 0.5);
  const double cap = room < 6 ? 0 : std::min(room / 5, 6.0);
  const std::string path =
      fmt::format("M{0:.2f} {1:.2f}V{2:.2f}M{3:.2f} {1:.2f}h{4:.2f}M{3:.2f} {2:.2f}h{4:.2f}",
                  across(x), down(from), down(to), across(x) - cap, 2 * cap);
  marks_ += element("path", {}, {{"class", cap > 0 ? "whisker" : "whisker faint"}, {"d", path}});
}

void Plot::dot(Point at, const char* look, const std::string& tip) {
  marks_ += element(
      "circle", element("title", tip),
      {{"class", look}, {"cx", number(across(at.x))}, {"cy", number(down(at.y))}, {"r", "4"}});
}

void Plot::line(const std::vector<Point>& points, const char* look) {
  std::string list;
  for (const auto& [x, y] : points) list += fmt::format("{:.1f},{:.1f} ", across(x), down(y));
  marks_ += element("polyline", {}, {{"class", look}, {"points", list}});
}

void Plot::band(double from, double to, bool is_shaded, const std::string& label,
                const std::string& tip) {
  const double size = across(to) - across(from);
  bands_ += rectangle(across(from), 0, size, height_ - bottom, is_shaded ? "band" : "clear", tip);
  if (!label.empty() && letter_width * static_cast<double>(label.size()) < size) {
    bands_ += text_at(across(from) + size / 2, top - 8, "middle", label);
  }
}

Markup Plot::axes() const {
  constexpr int most_across = 12;
  constexpr int most_down = 5;
  Markup markup;
  for (const double y : ticks_of(y_, most_down)) {
    const std::string path = fmt::format("M{} {:.2f}H{}", left, down(y), width - right);
    markup += element("path", {}, {{"class", "grid"}, {"d", path}});
    markup += text_at(left - 8, down(y) + 4, "end", y == 0 ? "0" : y_.format(y));
  }
  for (const double x : ticks_of(x_, most_across)) {
    markup += text_at(across(x), height_ - 8, "middle", x == 0 ? "0" : x_.format(x));
  }
  return markup;
}

Markup Plot::svg() const {
  const Markup chart = element("svg", bands_ + axes() + marks_,
                               {{"class", "plot"},
                                {"viewBox", fmt::format("0 0 {} {}", width, height_)},
                                {"role", "img"},
                                {"aria-label", title_}});
  return element("div", chart, {{"class", "scroll"}});
}

Markup share_bar(double share) {
  return element("svg", rectangle(0, 0, 100 * std::clamp(share, 0.0, 1.0), 10, "first", ""),
                 {{"class", "share"}, {"viewBox", "0 0 100 10"}, {"preserveAspectRatio", "none"}});
}

Markup legend(const std::vector<std::pair<const char*, const char*>>& entries) {
  Markup markup;
  for (const auto& [look, meaning] : entries) {
    markup += element("span", element("i", {}, {{"class", look}}) + meaning);
  }
  return element("div", markup, {{"class", "legend"}});
}

}  // namespace shardprof::html
