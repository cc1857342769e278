#include "orchestrator/base/terminal.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <fcntl.h>
#include <fmt/format.h>
#include <mutex>
#include <sys/ioctl.h>
#include <thread>
#include <unistd.h>

#include "common/error.hpp"
#include "common/text.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

bool locale_is_utf8() {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    const std::string value = lower_case(variable(name));
    if (!value.empty()) return value.find("utf") != std::string::npos;
  }
  return false;
}

constexpr const char* erase_line = "\r\x1b[K";

/// In terminal cells, which fmt counts when it pads: two for a CJK character.
std::size_t display_width(const std::string& text) {
  const std::size_t ample = 2 * text.size();
  return ample - (fmt::format("{:<{}}", text, ample).size() - text.size());
}

/// The last line of the process's terminal, which stdout, stderr and the heartbeat share.
class StatusLine {
 public:
  static StatusLine& instance() {
    static StatusLine line;
    return line;
  }

  /// Runs `write` with the line erased, and nothing drawn meanwhile.
  template <typename Write>
  auto erased_for(const Write& write) {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(is_drawn_, false)) std::fputs(erase_line, stderr);
    text_.clear();
    last_output_ = Clock::now();
    return write();
  }

  void set(const std::string& text) {
    const std::scoped_lock lock(mutex_);
    last_output_ = Clock::now();
    draw(text_ = text);
  }

  /// Shows for how long there has been nothing new. Where it cannot redraw, that takes a new line.
  void beat(bool can_redraw) {
    constexpr std::chrono::seconds before_clock{2};
    constexpr std::chrono::seconds between_lines{3};
    const std::scoped_lock lock(mutex_);
    const Clock::time_point now = Clock::now();
    const std::string line =
        (text_.empty() ? "working" : text_) + "  " +
        format_clock(std::chrono::duration<double>(now - last_output_).count());
    if (can_redraw && now - last_output_ >= before_clock) draw(line);
    if (!can_redraw && now - std::max(last_output_, last_line_) >= between_lines) {
      std::fputs((line + "\n").c_str(), stderr);
      last_line_ = now;
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// It leaves the cursor at the start, for what another process may print.
  void draw(const std::string& line) {
    std::fputs((erase_line + line + "\r").c_str(), stderr);
    is_drawn_ = true;
  }

  std::mutex mutex_;
  std::string text_;
  bool is_drawn_ = false;
  Clock::time_point last_output_ = Clock::now();
  Clock::time_point last_line_;
};

/// A thread that lives as long as the result, if anybody may be watching.
std::jthread start_heartbeat(const Style& style) {
  const Launcher launcher = find_launcher();
  // A launcher passes on what its ranks print, and they cannot tell where to.
  const bool is_watched =
      launcher.ranks > 1 || launcher.is_mpirun ? launcher.rank == 0 : ::isatty(STDERR_FILENO) != 0;
  if (!is_watched) return {};
  return std::jthread(
      [&line = StatusLine::instance(), can_redraw = style.terminal](const std::stop_token& stop) {
        sigset_t all;
        ::sigfillset(&all);
        ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any stopped;
        while (!stopped.wait_for(lock, stop, std::chrono::seconds(1),
                                 [&] { return stop.stop_requested(); })) {
          line.beat(can_redraw);
        }
      });
}

}  // namespace

Style Style::of(int fd) {
  Style style;
  // mpirun gives each rank a terminal, wherever its own output goes.
  style.terminal = ::isatty(fd) != 0 && variable("TERM") != "dumb" && !find_launcher().is_mpirun;
  style.colour = style.terminal && variable("NO_COLOR").empty();
  style.unicode = locale_is_utf8();
  if (style.terminal) {
    winsize size{};
    ::ioctl(fd, TIOCGWINSZ, &size);
    style.columns = size.ws_col > 0 ? size.ws_col : 80;
  }
  return style;
}

std::string Style::bar(double fraction, int width) const {
  constexpr std::array<const char*, 9> eighths{" ", "▏", "▎", "▍", "▌", "▋", "▊", "▉", "█"};
  const long filled = std::lround(std::clamp(fraction, 0.0, 1.0) * width * 8);
  std::string cells;
  for (long cell = 0; cell < width; ++cell) {
    const long part = std::clamp(filled - 8 * cell, 0L, 8L);
    const char* ascii = part >= 4 ? "#" : " ";
    cells += unicode ? eighths.at(part) : ascii;
  }
  return cells;
}

std::string Style::paint(const char* code, const std::string& text) const {
  return colour ? std::string("\x1b[") + code + "m" + text + "\x1b[0m" : text;
}

std::string printable(const std::string& text) {
  std::string shown = valid_utf8(text);
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return shown;
}

Console::Console() : style_(Style::of(STDERR_FILENO)) {}

void Console::note(const std::string& text) {
  if (!is_quiet_) print("", text);
}

void Console::warning(const std::string& text) {
  if (std::ranges::count(recent_warnings_, text) == 0) recent_warnings_.push_back(text);
  if (warnings_.insert(text).second) print(style_.yellow("warning:") + " ", text);
}

void Console::error(const std::string& text) { print(style_.red("error:") + " ", text); }

void Console::set_status(const std::string& line) { StatusLine::instance().set(line); }

void Console::clear_status() {
  StatusLine::instance().erased_for([] {});
}

void Console::print(const std::string& label, const std::string& text) {
  const std::string line = label + printable(speaker_ + text) + "\n";
  StatusLine::instance().erased_for([&] { std::fputs(line.c_str(), stderr); });
}

void print_result(const std::string& text) {
  const bool written = StatusLine::instance().erased_for([&] {
    return std::fwrite(text.data(), 1, text.size(), stdout) == text.size() &&
           std::fflush(stdout) == 0;
  });
  // A reader that has seen enough, such as `head`, is no failure.
  if (!written && errno != EPIPE) throw os_error("cannot write the output");
}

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

int exit_status_of(const std::function<int()>& work, Console& console) {
  try {
    return work();
  } catch (const Interrupted& interruption) {
    console.note(interruption.what());
    return 130;
  } catch (const UsageError& error) {
    console.error(error.what());
    return 2;
  } catch (const std::exception& error) {
    console.error(error.what());
    return 1;
  }
}

int run_main(const std::function<int(Console&)>& work) {
  // If stdin, stdout or stderr is closed, the next file opened would take its place.
  int fd = 0;
  while (fd >= 0 && fd <= STDERR_FILENO) fd = ::open("/dev/null", O_RDWR);
  ::close(fd);
  std::signal(SIGXFSZ, SIG_IGN);  // a write past a limit on file sizes then fails, with a cause
  Console console;
  const std::jthread heartbeat = start_heartbeat(console.style());
  return exit_status_of([&] { return work(console); }, console);
}

std::string shell_word(const std::string& word) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_@%+=:,./-").find(c) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  return "'" + join(split(word, '\''), R"('\'')") + "'";
}

}  // namespace shardprof
