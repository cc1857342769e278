// Charts in SVG. Their colours come from the page's style sheet, by class.
#pragma once

#include "orchestrator/html/markup.hpp"

namespace shardprof::html {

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
  void whisker(double x, double from, double to);
  void dot(Point at, const std::string& tip);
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
