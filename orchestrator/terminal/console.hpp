#pragma once

#include <set>
#include <string>

#include "orchestrator/terminal/style.hpp"

namespace shardprof {

/// All that goes to stderr: messages, one line each, above a status line that is redrawn in place.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { clear_status(); }

  const Style& style() const { return style_; }

  /// Whose messages these are, where several processes share the stream.
  void speak_as(const std::string& name) { speaker_ = name + ": "; }

  void note(const std::string& text);
  void warning(const std::string& text);
  void error(const std::string& text);

  /// For a terminal only.
  void set_status(const std::string& line);
  void clear_status();

 private:
  void print(const std::string& label, const std::string& text);

  Style style_;
  std::string speaker_;
  std::set<std::string> warnings_;  // none is given twice
  bool has_status_ = false;
};

/// Writes a command's result to stdout, and throws if that fails.
void print_result(const std::string& text);

}  // namespace shardprof
