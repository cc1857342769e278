// Numbers, sizes and shapes as people type and read them, in any locale.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/tensors.hpp"

namespace shardprof {

/// Empty unless the whole text is a finite number.
std::optional<double> parse_number(std::string_view text);
/// Also takes "8.0" and "1e3", but not "8.000", which may mean eight thousand.
std::optional<std::int64_t> parse_integer(std::string_view text);
/// Also takes "8k", "1.5K" and "1M", which count in powers of 1024.
std::optional<std::int64_t> parse_tokens(const std::string& text);
/// Whether a list of numbers, such as "1,024", looks like one number with a comma in it.
bool has_thousands_comma(const std::string& list);

/// "2GB", "1.5 GiB", "512m", "0", or a bare number of at least a million bytes. Throws
/// `UsageError`.
std::uint64_t parse_size(const std::string& text);

/// Bytes per second, from "1Gbps", "941 Mbits/sec" or "125MB/s". Throws `UsageError`.
double parse_bandwidth(const std::string& text);

/// Seconds, from "0.2ms", "50 usec", "2 min" or "0". Throws `UsageError`.
double parse_duration(const std::string& text);

/// One sample's "3,224,224", "3x224x224" or "(3, 224, 224)", with an optional ":int64". The spec
/// gets a batch dimension in front. Throws `UsageError`.
TensorSpec parse_shape(const std::string& text);

/// "torch.float16" of that, "float16", "FP16" or "half"; empty if PyTorch has no such type.
std::optional<std::string> canonical_dtype(const std::string& text);

/// "3" or "3-7", as its first and last number; empty if it is neither, or runs backwards.
std::optional<std::pair<int, int>> parse_span(const std::string& text, int least, int most);

/// The sizes as they would be typed, which cannot say where the batch is, or that there is none.
Shape typed_sizes(const TensorSpec& spec);
/// What `parse_shape` reads.
std::string shape_text(const TensorSpec& spec);

/// "1 layer", "2 layers".
std::string counted(std::int64_t count, const std::string& noun);
/// "2.36 MB", in powers of 1000.
std::string format_bytes(double bytes);
/// "941 Mbps".
std::string format_bandwidth(double bytes_per_s);
/// "14.3 ms".
std::string format_seconds(double seconds);
/// "+2.5%" for an estimate that is too high; empty if nothing was measured.
std::string format_error(double estimate, double measured);
/// "1:05" or "2:01:05".
std::string format_clock(double seconds);

/// Capped far above any real size, so that a sum over all the layers cannot overflow.
inline std::uint64_t whole_bytes(double bytes) {
  constexpr double most_bytes = 9e14;
  return static_cast<std::uint64_t>(std::round(bytes < most_bytes ? bytes : most_bytes));
}

}  // namespace shardprof
