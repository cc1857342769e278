#include "orchestrator/report/chrome_reader.hpp"

#include <cmath>
#include <fmt/format.h>
#include <istream>
#include <nlohmann/json.hpp>
#include <zlib.h>

#include "common/error.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

/// zlib passes on a file that is not compressed as it is.
class GzipBuffer final : public std::streambuf {
 public:
  explicit GzipBuffer(const fs::path& path) : file_(::gzopen(path.c_str(), "rbe"), ::gzclose) {
    if (!file_) throw os_error("cannot open it");
  }

  bool has_ended() const { return ended_; }

 private:
  int_type underflow() override {
    const int count = ::gzread(file_.get(), bytes_.data(), static_cast<unsigned>(bytes_.size()));
    int status = Z_OK;
    ::gzerror(file_.get(), &status);
    if (status == Z_ERRNO) throw os_error("cannot read it");
    if (status != Z_OK) throw Error("its compressed data is damaged or cut short");
    ended_ = count == 0;
    if (ended_) return traits_type::eof();
    setg(bytes_.data(), bytes_.data(), bytes_.data() + count);
    return traits_type::to_int_type(bytes_[0]);
  }

  std::unique_ptr<gzFile_s, decltype(&::gzclose)> file_;
  std::vector<char> bytes_ = std::vector<char>(1 << 18);
  bool ended_ = false;
};

/// Microseconds since 1970 with three decimals are more than a double holds. Empty unless it is a
/// number to which another can be added.
std::optional<std::int64_t> parse_nanoseconds(std::string_view microseconds) {
  constexpr double most_us = 4e15;
  const std::optional<double> rough = parse_number(microseconds);
  if (!rough || std::abs(*rough) > most_us) return std::nullopt;
  const std::size_t point = std::min(microseconds.find('.'), microseconds.size());
  if (*rough < 1 || microseconds.find_first_of("eE") != std::string::npos) {
    return std::llround(*rough * 1e3);
  }
  return parse_integer(microseconds.substr(0, point)).value_or(0) * 1000 +
         std::llround(parse_number(microseconds.substr(point)).value_or(0) * 1e3);
}

class EventCollector final : public nlohmann::json_sax<nlohmann::json> {
 public:
  EventCollector(const GzipBuffer& source, const std::function<void(const ChromeEvent&)>& take)
      : source_(source), take_(take) {}

  bool has_found_events() const { return has_found_events_; }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool number_integer(number_integer_t value) override {
    return scalar(fmt::format_int(value).c_str());
  }
  bool number_unsigned(number_unsigned_t value) override {
    return scalar(fmt::format_int(value).c_str());
  }
  bool number_float(number_float_t /*value*/, const string_t& text) override {
    return scalar(text);
  }
  bool string(string_t& value) override { return scalar(value); }

  bool key(string_t& name) override {
    key_ = name;
    if (depth_ == list_depth_ + 1) is_in_arguments_ = name == "args";
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    if (depth_++ == list_depth_) event_ = {};
    return true;
  }
  bool end_object() override {
    if (--depth_ == list_depth_) take_(event_);
    return true;
  }
  bool start_array(std::size_t /*size*/) override {
    ++depth_;
    if (depth_ == 1 || (depth_ == 2 && list_depth_ == outside && key_ == "traceEvents")) {
      list_depth_ = depth_;
      has_found_events_ = true;
    }
    return true;
  }
  bool end_array() override {
    if (depth_-- == list_depth_) list_depth_ = outside;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::detail::exception& /*error*/) override {
    if (!source_.has_ended()) throw Error(fmt::format("it is not valid JSON at byte {}", position));
    if (list_depth_ == 1 && depth_ == 1) return false;
    throw Error(position <= 1 ? "it is empty" : "it is cut short");
  }

 private:
  static constexpr std::int64_t outside = -10;

  bool scalar(std::string_view text) {
    const std::string_view key = key_;
    if (depth_ == list_depth_ + 2 && is_in_arguments_ &&
        (key == "External id" || key == "external id")) {
      event_.external_id = static_cast<std::uint64_t>(parse_integer(text).value_or(0));
    }
    if (depth_ != list_depth_ + 1) return true;
    if (key == "name") event_.name = text;
    if (key == "cat") event_.category = text;
    if (key == "ph") event_.phase = text;
    if (key == "pid") event_.process = text;
    if (key == "tid") event_.thread = text;
    if (key == "ts") event_.start_ns = parse_nanoseconds(text);
    if (key == "dur") event_.duration_ns = parse_nanoseconds(text);
    return true;
  }

  const GzipBuffer& source_;
  const std::function<void(const ChromeEvent&)>& take_;
  std::int64_t depth_ = 0;
  std::int64_t list_depth_ = outside;  // of the list of events, while in it
  bool has_found_events_ = false;
  bool is_in_arguments_ = false;
  std::string key_;
  ChromeEvent event_;
};

}  // namespace

void read_chrome_trace(const fs::path& path, const std::function<void(const ChromeEvent&)>& take) {
  GzipBuffer buffer(path);
  std::istream stream(&buffer);
  EventCollector collector(buffer, take);
  nlohmann::json::sax_parse(stream, &collector);
  if (!collector.has_found_events())
    throw Error("it has no traceEvents, so it is not a Chrome trace");
}

}  // namespace shardprof
