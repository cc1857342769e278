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

}  // namespace shardprof::html
