#include "orchestrator/base/units.hpp"

#include <algorithm>
#include <charconv>
#include <fmt/ranges.h>
#include <map>
#include <regex>

#include "common/error.hpp"
#include "common/text.hpp"

namespace shardprof {
namespace {

// Above it a double no longer holds every whole number.
constexpr double largest_exact = 9007199254740992.0;

template <typename T>
std::optional<T> parse_whole_text(std::string_view spaced) {
  std::string text = trim(spaced);
  if (text.starts_with('+') && !text.starts_with("+-")) text.erase(0, 1);
  T value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value;
}

/// Three significant digits in the largest of `units`, each 1000 times the one before, that fits.
std::string format_scaled(double value, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; value >= 999.5 && unit + 1 != units.end(); ++unit) value /= 1000;
  const int decimals = static_cast<int>(value < 99.95) + static_cast<int>(value < 9.995);
  return fmt::format("{:.{}f} {}", value, decimals, *unit);
}

std::string without_brackets(const std::string& text) {
  const bool bracketed = text.size() >= 2 && ((text.front() == '(' && text.back() == ')') ||
                                              (text.front() == '[' && text.back() == ']'));
  return bracketed ? trim(text.substr(1, text.size() - 2)) : text;
}

std::pair<std::optional<double>, std::string> split_off_unit(const std::string& text) {
  static const std::regex spaces("[ \\t\\r\\n]|\u00A0|\u2009|\u202F");
  const std::size_t unit_at = text.find_last_of("0123456789.") + 1;
  return {parse_number(text.substr(0, unit_at)),
          std::regex_replace(text.substr(unit_at), spaces, "")};
}

/// Of "k" or "gi"; 0 if it is no prefix.
double factor_of(const std::string& prefix) {
  static const std::map<std::string, double> factors{
      {"", 1},        {"k", 1e3},     {"m", 1e6},     {"g", 1e9},    {"t", 1e12},
      {"ki", 0x1p10}, {"mi", 0x1p20}, {"gi", 0x1p30}, {"ti", 0x1p40}};
  const auto found = factors.find(prefix);
  return found != factors.end() ? found->second : 0;
}

/// 0 if it is none.
double bandwidth_of(const std::string& text) {
  constexpr std::size_t longest_unit = 20;
  static const std::regex form("([kmgt]i?)?(bits?|bytes?|be?)(ps|/s|/sec|/second)?",
                               std::regex::icase);
  const auto [amount, unit] = split_off_unit(text);
  std::smatch parts;
  if (unit.size() > longest_unit || !std::regex_match(unit, parts, form)) return 0;
  std::string prefix = lower_case(parts[1]);
  const std::string base = lower_case(parts[2]);
  const bool is_bits = base.starts_with("bi") || base == "be" || parts[2] == "b";
  const bool may_be_a_size = !parts[3].matched && (base == "b" || !is_bits);
  // People write these for bytes as often as for bits.
  const bool is_unclear = parts[3] == "PS" || (parts[2] == "b" && parts[3].str().starts_with('/') &&
                                               (parts[1] == "m" || parts[1] == "g"));
  if (may_be_a_size || is_unclear) return 0;
  // Only iperf spells it so, and it counts bytes in powers of 1024.
  if (unit.ends_with("Bytes/sec") && prefix.size() == 1) prefix += 'i';
  return amount.value_or(0) * factor_of(prefix) / (is_bits ? 8 : 1);
}

}  // namespace

std::optional<double> parse_number(std::string_view text) {
  const std::optional<double> value = parse_whole_text<double>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  if (const auto exact = parse_whole_text<std::int64_t>(text)) return exact;
  const std::optional<double> value = parse_number(text);
  if (!value || std::trunc(*value) != *value || std::abs(*value) > largest_exact) {
    return std::nullopt;
  }
  // Much of the world writes eight thousand as 8.000.
  if (trim(text).ends_with(".000") && *value != 0 && std::abs(*value) < 1000) return std::nullopt;
  return static_cast<std::int64_t>(*value);
}

std::optional<std::int64_t> parse_tokens(const std::string& text) {
  static const std::map<std::string, double> factors{
      {"k", 0x1p10}, {"ki", 0x1p10}, {"m", 0x1p20}, {"mi", 0x1p20}};
  const auto [amount, unit] = split_off_unit(text);
  const auto factor = factors.find(lower_case(unit));
  if (!amount || factor == factors.end()) return parse_integer(text);
  if (text.find(".000") != std::string::npos) return std::nullopt;
  return parse_integer(fmt::to_string(*amount * factor->second));
}

bool has_thousands_comma(const std::string& list) {
  static const std::regex group(R"(\d,0\d\d(?!\d))");
  return std::regex_search(list, group);
}

std::uint64_t parse_size(const std::string& text) {
  // A smaller number was meant in MB or GB, as other programs count.
  constexpr double least_bare_bytes = 1e6;
  const auto [amount, unit] = split_off_unit(text);
  static const std::regex base("b(ytes?)?$");
  const double factor = factor_of(std::regex_replace(lower_case(unit), base, ""));
  if (amount == 0 && factor > 0) return 0;
  const double bytes = amount.value_or(0) * factor;
  if (unit.empty() && bytes > 0 && bytes < least_bare_bytes) {
    throw UsageError(fmt::format("the size {0} needs a unit, as in {0}MB or {0}GB", trim(text)));
  }
  if (bytes < 1 || bytes > largest_exact) {
    throw UsageError("'" + text + "' is not a size; write one such as 500MB, 2GB or 1.5 GiB");
  }
  return static_cast<std::uint64_t>(std::round(bytes));
}

double parse_bandwidth(const std::string& text) {
  const double rate = bandwidth_of(text);
  if (rate <= 0 || !std::isfinite(rate)) {
    throw UsageError("'" + text + "' is not a bandwidth; write one in bits, such as 1Gbps, or in " +
                     "bytes, such as 125MB/s");
  }
  return rate;
}

double parse_duration(const std::string& text) {
  static const std::map<std::string, double> units{{"s", 1},          {"ms", 1e3},      {"us", 1e6},
                                                   {"µs", 1e6},       {"μs", 1e6},      {"ns", 1e9},
                                                   {"min", 1.0 / 60}, {"h", 1.0 / 3600}};
  static const std::regex long_ending("(s)ec(ond)?s?$|(min)(ute)?s?$|(h)(ou)?rs?$");
  const auto [amount, unit] = split_off_unit(text);
  if (amount == 0 && unit.empty()) return 0;
  const auto per_second = units.find(std::regex_replace(lower_case(unit), long_ending, "$1$3$5"));
  if (!amount || *amount < 0 || per_second == units.end()) {
    throw UsageError("'" + text +
                     "' is not a duration; write one with a unit, such as 0.2ms or 50us");
  }
  return *amount / per_second->second;
}

TensorSpec parse_shape(const std::string& text) {
  const UsageError bad("'" + text + "' is not a shape; write one sample's sizes, such as " +
                       "3,224,224 or 128:int64");
  const std::vector<std::string> parts = split(lower_case(text), ':');
  if (parts.size() > 2 || trim(parts[0]).empty() || has_thousands_comma(text))
    throw UsageError(bad);
  TensorSpec spec{.dims = {Dim::batch()}};
  if (parts.size() == 2) {
    spec.dtype = trim(parts[1]);
    if (spec.dtype.empty()) throw UsageError(bad);
    if (!spec.dtype.starts_with("torch.")) spec.dtype.insert(0, "torch.");
    spec.dtype = canonical_dtype(spec.dtype).value_or(spec.dtype);
  }

  std::string sizes = without_brackets(trim(parts[0]));
  if (sizes.empty()) return spec;              // "()": one scalar per sample
  if (sizes.ends_with(',')) sizes.pop_back();  // Python's "(128,)"
  for (std::size_t at = 0; (at = sizes.find("×")) != std::string::npos;) sizes.replace(at, 2, "x");
  std::ranges::replace(sizes, 'x', ',');
  for (const std::string& part : split(sizes, ',')) {
    const std::optional<std::int64_t> size = parse_whole_text<std::int64_t>(part);
    if (!size || *size < 1) throw UsageError(bad);
    spec.dims.push_back({.size = *size});
  }
  check_tensor_size(spec, {.batch = 1});
  return spec;
}

std::optional<std::string> canonical_dtype(const std::string& text) {
  constexpr std::size_t longest_name = 30;
  static const std::map<std::string, std::string> aliases{
      {"half", "float16"},    {"float", "float32"},    {"double", "float64"},
      {"short", "int16"},     {"int", "int32"},        {"long", "int64"},
      {"chalf", "complex32"}, {"cfloat", "complex64"}, {"cdouble", "complex128"},
      {"fp16", "float16"},    {"fp32", "float32"},     {"fp64", "float64"},
      {"f16", "float16"},     {"f32", "float32"},      {"f64", "float64"},
      {"bf16", "bfloat16"}};
  static const std::regex names(
      "bool|u?int([1-8]|16|32|64)|float(16|32|64)|bfloat16|complex(32|64|128)|float[48]_"
      "e\\dm\\d\\w*|"
      "q(int8|uint8|int32|uint4x2|uint2x4)|bits(8|16|1x8|2x4|4x2)");
  std::string name = lower_case(trim(text));
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  if (aliases.contains(name)) name = aliases.at(name);
  if (name.size() > longest_name || !std::regex_match(name, names)) return std::nullopt;
  return "torch." + name;
}

std::optional<std::pair<int, int>> parse_span(const std::string& text, int least, int most) {
  const std::vector<std::string> ends = split(text, '-');
  const std::optional<int> first = parse_whole_text<int>(ends.front());
  const std::optional<int> last = parse_whole_text<int>(ends.back());
  if (ends.size() > 2 || !first || !last || *first < least || *first > *last || *last > most) {
    return std::nullopt;
  }
  return std::pair(*first, *last);
}

Shape typed_sizes(const TensorSpec& spec) {
  return sample_shape(sizes_at(spec, {.batch = 2}), 2, &spec);
}

std::string shape_text(const TensorSpec& spec) {
  const Shape sizes = typed_sizes(spec);
  return (sizes.empty() ? "()" : fmt::to_string(fmt::join(sizes, ","))) +
         (spec.dtype.empty() ? "" : ":" + spec.dtype);
}

std::string counted(std::int64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : noun.ends_with("ch") ? "es" : "s");
}

std::string format_bytes(double bytes) {
  if (bytes < 0) return "-" + format_bytes(-bytes);
  if (bytes < 999.5) return fmt::format("{:.0f} B", bytes);
  return format_scaled(bytes / 1000, {"kB", "MB", "GB", "TB"});
}

std::string format_bandwidth(double bytes_per_s) {
  return format_scaled(8 * bytes_per_s, {"bps", "kbps", "Mbps", "Gbps"});
}

std::string format_seconds(double seconds) {
  return format_scaled(seconds * 1e6, {"us", "ms", "s"});
}

std::string format_error(double estimate, double measured) {
  return measured > 0 ? fmt::format("{:+.1f}%", 100 * (estimate / measured - 1)) : "";
}

std::string format_clock(double seconds) {
  const long long whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace shardprof
