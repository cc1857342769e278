// The requests that a server gets: their lengths, and when they arrive.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace shardprof {

struct Request {
  double arrival_s = 0;
  int prompt = 0;
  int gen = 0;
};

struct RequestList {
  std::vector<Request> requests;  // There is at least one. They are in the order of their times.
  /// If they have times, this is how many come in a second on average.
  std::optional<double> own_rate;
  int longest = 0;       // It is the largest sum of a prompt and its answer ...
  int longest_line = 0;  // ... and this is where the file has it.

  /// Rounded up.
  int mean(int Request::* length) const;
  /// Returns so many of them, starting again at their end. Their own times are stretched to that
  /// mean rate. Without times they arrive at random, and in the same way at every call.
  std::vector<Request> arriving(double rate, std::size_t count) const;
};

/// Reads a table with a heading, as docs/serving.md describes it. Throws `BadValue`.
RequestList parse_requests(std::string text);
RequestList read_requests(const std::string& path);

}  // namespace shardprof
