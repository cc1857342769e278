// Markup in which text from a file or a model cannot become anything but text.
#pragma once

#include <string>
#include <vector>

namespace shardprof::html {

/// It is made from text only by escaping that, or on purpose by `trusted`.
class Markup {
 public:
  Markup() = default;
  Markup(const std::string& text);
  Markup(const char* text) : Markup(std::string(text)) {}
  static Markup trusted(std::string source);

  Markup& operator+=(const Markup& more);
  const std::string& source() const { return source_; }
  bool empty() const { return source_.empty(); }

 private:
  std::string source_;
};

Markup operator+(Markup first, const Markup& second);

using Attributes = std::vector<std::pair<const char*, std::string>>;

Markup element(const char* tag, const Markup& content = {}, const Attributes& attributes = {});

/// A title that starts with '>' is that of a column of numbers.
Markup table(const std::vector<std::string>& titles, const std::vector<std::vector<Markup>>& rows);

/// Empty if the content is.
Markup section(const std::string& title, const std::string& caption, const Markup& content);

/// Folded away under a summary.
Markup details(const std::string& summary, const Markup& content);

using Lines = std::vector<std::vector<Markup>>;

/// A table, which is folded away under a count of that noun if it is long.
Markup folded_if_long(const std::string& noun, const std::vector<std::string>& titles,
                      const Lines& lines);

/// One large figure, for an element of the class "tiles".
Markup tile(const std::string& figure, const std::string& meaning);

/// Text whose lines and spaces are kept.
Markup preformatted(const std::string& text, const char* look = "");

// Charts in SVG. Their colours come from the page's style sheet, by class.

struct Axis {
  double low = 0;
  double high = 0;
  std::string (*format)(double) = nullptr;
  bool is_whole = false;  // it has ticks only at whole numbers
};

struct Point {
  double x = 0;
  double y = 0;
};

/// A `tip` is shown when the pointer rests on the mark.
class Plot {
 public:
  Plot(std::string title, Axis x, Axis y, double height = 220);

  /// One unit wide.
  void bar(double x, double from, double to, const char* look, const std::string& tip);
  void box(Point low, Point high, const char* look, const std::string& tip);
  void whisker(double x, double from, double to);
  void dot(Point at, const char* look, const std::string& tip);
  void line(const std::vector<Point>& points, const char* look);
  /// Behind all else, over the whole height. The label is left out if it does not fit.
  void band(double from, double to, bool is_shaded, const std::string& label,
            const std::string& tip);

  Markup svg() const;

 private:
  double across(double x) const;
  double down(double y) const;
  Markup axes() const;

  std::string title_;
  Axis x_;
  Axis y_;
  double height_;
  Markup bands_;
  Markup marks_;
};

/// For a table's cell: a bar that fills that share of it.
Markup share_bar(double share);

/// Each entry is a class and what it stands for.
Markup legend(const std::vector<std::pair<const char*, const char*>>& entries);

}  // namespace shardprof::html
