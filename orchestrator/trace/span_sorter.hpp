// Sorts any number of spans in bounded memory, by way of a temporary file.
#pragma once

#include "common/unique_fd.hpp"
#include "orchestrator/trace/nesting.hpp"

namespace shardprof {

class SpanSorter {
 public:
  using Less = bool (*)(const Span&, const Span&);

  explicit SpanSorter(Less less, std::size_t most_in_memory = 1'000'000)
      : less_(less), most_in_memory_(most_in_memory) {}

  void add(const Span& span);
  /// Gives all of them to `take`, in order. It can be called once.
  void drain(const std::function<void(const Span&)>& take);

 private:
  /// A sorted part of the file, counted in spans.
  struct Run {
    std::size_t next = 0;
    std::size_t end = 0;
    std::vector<Span> read;  // backwards
  };

  void spill();
  /// False once the run is used up.
  bool refill(Run& run) const;

  Less less_;
  std::size_t most_in_memory_;
  std::vector<Span> spans_;
  UniqueFd file_;
  std::vector<Run> runs_;
};

}  // namespace shardprof
