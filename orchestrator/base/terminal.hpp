// Messages and tables for people to read.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace shardprof {

/// What a stream can show.
struct Style {
  bool terminal = false;
  bool colour = false;
  bool unicode = false;
  int columns = 0;  // 0 if it is not a terminal

  /// Honours NO_COLOR, TERM=dumb and the locale's encoding.
  static Style of(int fd);

  std::string bold(const std::string& text) const { return paint("1", text); }
  std::string red(const std::string& text) const { return paint("1;31", text); }
  std::string yellow(const std::string& text) const { return paint("1;33", text); }
  std::string cyan(const std::string& text) const { return paint("36", text); }

  /// `width` cells, of which that fraction is filled.
  std::string bar(double fraction, int width) const;

 private:
  std::string paint(const char* code, const std::string& text) const;
};

/// As UTF-8, with control characters replaced so that text from a file cannot drive the terminal.
std::string printable(const std::string& text);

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

  /// While it is quiet, it prints no notes.
  void set_quiet(bool is_quiet) { is_quiet_ = is_quiet; }
  bool is_quiet() const { return is_quiet_; }

  void note(const std::string& text);
  void warning(const std::string& text);
  void error(const std::string& text);

  /// Those since the last call, in order, whether or not they had been printed before.
  std::vector<std::string> take_warnings() { return std::exchange(recent_warnings_, {}); }

  /// For a terminal only. While nothing new is shown, a clock runs in the `clock_columns` after it.
  static constexpr int clock_columns = 9;
  void set_status(const std::string& line);
  void clear_status();

 private:
  void print(const std::string& label, const std::string& text);

  Style style_;
  std::string speaker_;
  bool is_quiet_ = false;
  std::set<std::string> warnings_;  // none is printed twice
  std::vector<std::string> recent_warnings_;
};

/// Writes a command's result to stdout, and throws if that fails.
void print_result(const std::string& text);

enum class Look { text, number, bar };

/// Text in aligned columns.
class Table {
 public:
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

/// What `work` returns. If it throws, the error is printed, and decides the status.
int exit_status_of(const std::function<int()>& work, Console& console);

/// The same for a whole program. On a terminal it shows that it is alive while `work` is silent.
int run_main(const std::function<int(Console&)>& work);

/// Returns the word as it can be pasted into a shell, with quotes if it needs them.
std::string shell_word(const std::string& word);

}  // namespace shardprof
