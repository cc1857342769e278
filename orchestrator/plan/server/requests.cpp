#include "orchestrator/plan/server/requests.hpp"

#include <boost/tokenizer.hpp>
#include <chrono>
#include <fmt/format.h>
#include <random>
#include <regex>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/terminal.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/base/yaml.hpp"

namespace shardprof {
namespace {

using Cells = std::vector<std::string>;
using yaml::BadValue;

// A heading counts without its case, spaces and underscores.
constexpr std::array prompt_headings{"prompt",       "prompttokens", "contexttokens",
                                     "inputtokens",  "inputlength",  "numprefilltokens",
                                     "requesttokens"};
constexpr std::array gen_headings{
    "gen",          "outputtokens",    "generatedtokens", "completiontokens",
    "outputlength", "numdecodetokens", "responsetokens"};
constexpr std::array time_headings{"time",    "times",       "seconds",  "timestamp",
                                   "arrival", "arrivaltime", "arrivedat"};

Cells cells_of(const std::string& line, char separator) {
  using Separator = boost::escaped_list_separator<char>;
  Cells cells;
  for (const std::string& cell :
       boost::tokenizer<Separator>(line, Separator("", std::string(1, separator), "\"")))
    cells.push_back(trim(cell));
  return cells;
}

/// Returns its lines, with blank ones in place of those that continue a quoted cell.
std::vector<std::string> records_of(const std::string& text) {
  std::vector<std::string> records(1);
  std::size_t current = 0;
  bool is_quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '\r' && text[at + 1] == '\n') continue;
    if (c != '\r' && c != '\n') {
      is_quoted ^= c == '"';
      records[current] += c;
      continue;
    }
    records.emplace_back();
    if (!is_quoted) current = records.size() - 1;
  }
  if (is_quoted) throw BadValue(static_cast<int>(current) + 1, "a quotation mark is never closed");
  return records;
}

struct Columns {
  char separator = ',';
  std::size_t count = 0;
  std::optional<std::size_t> prompt;
  std::optional<std::size_t> gen;
  std::optional<std::size_t> time;
};

std::optional<std::size_t> column_among(const Cells& headings, std::span<const char* const> names,
                                        int line) {
  std::optional<std::size_t> found;
  for (std::size_t i = 0; i < headings.size(); ++i) {
    std::string name = lower_case(headings[i]);
    std::erase_if(name, [](char c) { return c < 'a' || c > 'z'; });
    if (std::ranges::count(names, name) == 0) continue;
    if (found) {
      throw BadValue(line, printable(fmt::format("the columns {} and {} mean the same; delete one",
                                                 headings[*found], headings[i])));
    }
    found = i;
  }
  return found;
}

constexpr const char* heading_needed =
    "a heading with the columns prompt and gen, or ContextTokens and GeneratedTokens";

/// Returns none for a title or a note above the table.
std::optional<Columns> columns_of(const std::string& heading, int line) {
  for (const char separator : {',', ';', '\t'}) {
    const Cells names = cells_of(heading, separator);
    const Columns columns{separator, names.size(), column_among(names, prompt_headings, line),
                          column_among(names, gen_headings, line),
                          column_among(names, time_headings, line)};
    if (columns.prompt && columns.gen) return columns;
  }
  if (heading.find_first_not_of("0123456789,;\t \".:-+/TZ") == std::string::npos)
    throw BadValue(line, fmt::format("the requests need {} above them", heading_needed));
  return std::nullopt;
}

int length_in(const std::string& cell, const char* what, char separator, int line) {
  // No length has a fraction, so a mark before three digits can only part the thousands.
  static const std::regex grouped("[1-9]\\d{0,2}((,|\\.| |'|\u00A0|\u202F)\\d{3})+");
  constexpr std::size_t longest_cell = 40;
  if (cell.empty()) throw BadValue(line, fmt::format("the length of the {} is missing", what));
  std::string digits = cell;
  const bool has_marks = digits.find_first_not_of("0123456789") != std::string::npos;
  if (has_marks && digits.size() < longest_cell &&
      !digits.ends_with(separator == ';' ? ",000" : ".000") && std::regex_match(digits, grouped))
    std::erase_if(digits, [](char c) { return c < '0' || c > '9'; });
  std::ranges::replace(digits, ',', '.');
  const std::int64_t length = parse_integer(digits).value_or(-1);
  if (length < 0 || length > limits::tokens) {
    throw BadValue(
        line, printable(fmt::format(
                  "the length of the {} is '{}', but must be a whole number from 0 to {}", what,
                  cell.substr(0, longest_cell), limits::tokens)));
  }
  // Traces record a request that was cut off with 0, and it still takes a pass.
  return static_cast<int>(std::max<std::int64_t>(length, 1));
}

/// A date may have its day or its month first. A reading that is no date is NaN.
struct Readings {
  double day_first_s = 0;
  double month_first_s = 0;
};

Readings moment_in(std::string cell, char separator, int line) {
  static const std::regex form(
      R"((\d{1,4})([-/.])(\d\d?)\2(\d{1,4}),?[T ])"
      R"((\d\d?):(\d\d):(\d\d(?:\.\d+)?)(?: ([AP])M|Z|([-+])(\d\d):?(\d\d))?)");
  constexpr std::size_t longest_cell = 60;
  cell.resize(std::min(cell.size(), longest_cell));
  if (separator != ',') std::ranges::replace(cell, ',', '.');
  if (const std::optional<double> seconds = parse_number(cell)) return {*seconds, *seconds};
  std::smatch part;
  const auto number = [&](int index) { return parse_number(part.str(index)).value_or(0); };
  const auto seconds_on = [&](int year, int month, int day) {
    const std::chrono::year_month_day date =
        std::chrono::year(std::stoi(part[year])) / std::stoi(part[month]) / std::stoi(part[day]);
    if (!date.ok() || number(month) > 12 || number(day) > 31) return std::nan("");
    const auto days = static_cast<double>(std::chrono::sys_days(date).time_since_epoch().count());
    const double hours =
        part[8].matched ? std::fmod(number(5), 12) + (part[8] == "P" ? 12 : 0) : number(5);
    const double zone_minutes = (part[9] == "-" ? -1 : 1) * (60 * number(10) + number(11));
    return ((24 * days + hours) * 60 + number(6) - zone_minutes) * 60 + number(7);
  };
  if (std::regex_match(cell, part, form)) {
    const bool has_year_first = part.length(1) == 4;
    const double day_first_s = has_year_first ? seconds_on(1, 3, 4) : seconds_on(4, 3, 1);
    const Readings found{day_first_s,
                         has_year_first || part[2] == "." ? day_first_s : seconds_on(4, 1, 3)};
    if (!std::isnan(found.day_first_s) || !std::isnan(found.month_first_s)) return found;
  }
  throw BadValue(line,
                 printable("the time '" + cell +
                           "' is neither seconds nor like 2023-11-16 18:15:46.68; if a "
                           "spreadsheet has shortened it, use the original or delete that column"));
}

/// Only the times between the requests count, so the two readings may agree.
void take_moments(const std::vector<Readings>& moments, std::vector<Request>& requests) {
  const auto fits = [&](double Readings::* reading) {
    return std::ranges::none_of(moments, [](double time) { return std::isnan(time); }, reading);
  };
  const auto shift = [](const Readings& one) {
    return std::round(one.day_first_s - one.month_first_s);
  };
  const bool is_day_first = fits(&Readings::day_first_s);
  if (is_day_first == fits(&Readings::month_first_s) &&
      (!is_day_first ||
       std::ranges::adjacent_find(moments, std::not_equal_to(), shift) != moments.end()))
    throw BadValue(0, "its dates may have the day or the month first; write them like 2023-11-16");
  for (std::size_t i = 0; i < moments.size(); ++i)
    requests[i].arrival_s = is_day_first ? moments[i].day_first_s : moments[i].month_first_s;
}

void settle_times(const std::vector<Readings>& moments, RequestList& list) {
  std::vector<Request>& all = list.requests;
  take_moments(moments, all);
  std::ranges::stable_sort(all, {}, &Request::arrival_s);
  const double first_s = all.front().arrival_s;
  for (Request& one : all) one.arrival_s -= first_s;
  const double rate = static_cast<double>(all.size() - 1) / all.back().arrival_s;
  if (all.size() > 1 && (rate <= 0 || !std::isfinite(rate)))
    throw BadValue(0, "its times give no rate, as when all are the same; delete that column");
  if (all.size() > 1) list.own_rate = rate;
}

}  // namespace

int RequestList::mean(int Request::* length) const {
  std::size_t sum = 0;
  for (const Request& one : requests) sum += one.*length;
  return static_cast<int>((sum + requests.size() - 1) / requests.size());
}

std::vector<Request> RequestList::arriving(double rate, std::size_t count) const {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): plans must be repeatable
  std::vector<Request> all;
  all.reserve(count);
  double gaps = 0;  // The time so far, in mean gaps.
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t place = i % requests.size();
    Request& one = all.emplace_back(requests[place]);
    one.arrival_s = own_rate ? static_cast<double>(i - place) + one.arrival_s * *own_rate : gaps;
    gaps -= std::log1p(-std::ldexp(static_cast<double>(random() >> 11), -53));
  }
  const double scale = (own_rate ? 1 : static_cast<double>(count) / gaps) / rate;
  for (Request& one : all) one.arrival_s *= scale;
  return all;
}

RequestList parse_requests(std::string text) {
  if (text.find('\0') != std::string::npos)
    throw BadValue(0, "it is a workbook, or text in UTF-16; save it as CSV");
  if (text.starts_with("\uFEFF")) text.erase(0, 3);
  RequestList list;
  std::optional<Columns> columns;
  std::vector<Readings> moments;
  int line = 0;
  for (const std::string& record : records_of(text)) {
    ++line;
    if (record.find_first_not_of(",;\t \"") == std::string::npos || record.starts_with("# "))
      continue;
    if (!columns) {
      columns = columns_of(record, line);
      continue;
    }
    Cells cells = cells_of(record, columns->separator);
    while (cells.back().empty() && cells.size() > columns->count) cells.pop_back();
    if (cells.size() > columns->count)
      throw BadValue(line, "it has more cells than the heading; put nothing between the thousands");
    cells.resize(columns->count);
    if (columns->time)
      moments.push_back(moment_in(cells[*columns->time], columns->separator, line));
    const Request one{0, length_in(cells[*columns->prompt], "prompt", columns->separator, line),
                      length_in(cells[*columns->gen], "answer", columns->separator, line)};
    if (one.prompt + one.gen > list.longest)
      std::tie(list.longest, list.longest_line) = std::pair(one.prompt + one.gen, line);
    list.requests.push_back(one);
    if (std::ssize(list.requests) > limits::requests)
      throw BadValue(line, fmt::format("the limit is {} requests", limits::requests));
  }
  if (!columns) throw BadValue(0, fmt::format("it needs {}", heading_needed));
  if (list.requests.empty()) throw BadValue(0, "it lists no requests");
  if (columns->time) settle_times(moments, list);
  return list;
}

RequestList read_requests(const std::string& path) {
  return yaml::in_file(path, [&] { return parse_requests(read_file(path)); });
}

}  // namespace shardprof
