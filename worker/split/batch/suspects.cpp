#include "worker/split/batch/suspects.hpp"

#include <algorithm>
#include <optional>

namespace shardprof {
namespace {

/// A slice that ends later than this means "to the end".
constexpr std::int64_t largest_batch_size = 1024;

/// One operator in both traces.
class Pair {
 public:
  Pair(const Trace& a, const Trace& b, std::size_t index)
      : a_(a), b_(b), first_(a.events[index]), second_(b.events[index]) {}

  /// `x.view(2, -1)`, where the batch came first and is now spread over a later dimension.
  std::optional<std::int64_t> reshaped_to() const {
    if (!is_reshape(first_) || !has_tensors()) return std::nullopt;
    if (!follows(0, 0)) return reshaped_after_sequence();
    if (first_.results.empty() || second_.results.empty()) return asked_rows();
    const Shape& a = first_.results[0].tensors.at(0).sizes;
    const Shape& b = second_.results[0].tensors.at(0).sizes;
    if (a.size() < 2 || a.size() != b.size() || a[0] != b[0]) return std::nullopt;
    // Only a dimension has been put in front, as `unsqueeze` would.
    if (a[0] == 1 && a[1] == input(first_)[0] && b[1] == input(second_)[0] && a.size() > 2) {
      return std::nullopt;
    }
    return samples_in(a[0]);
  }

  /// How many samples `x[:2]` or `x[1]` needs.
  std::optional<std::int64_t> picked() const {
    const bool slices = first_.op == "slice";
    const bool narrows = first_.op == "narrow";
    if ((!slices && !narrows && first_.op != "select") || !has_tensors()) return std::nullopt;
    const std::optional<std::size_t> dim = dimension(1);
    if (!dim || !follows(0, *dim) || input(first_)[*dim] != a_.batch_size) return std::nullopt;
    const std::optional<std::int64_t> last = constant(slices || narrows ? 3 : 2);
    if (!last || *last < 0 || *last > largest_batch_size) return std::nullopt;
    if (slices) return last;
    return *last + (narrows ? constant(2).value_or(0) : 1);
  }

  /// The rows of the fixed tensor in `cat([zeros(1, n), x])`.
  std::optional<std::int64_t> joined_to() const {
    if (first_.op != "cat" || !has_tensors()) return std::nullopt;
    const std::optional<std::size_t> dim = dimension(1);
    if (!dim) return std::nullopt;
    std::optional<std::int64_t> fixed;
    bool batched = false;
    const std::vector<TensorInfo>& parts = first_.arguments[0].tensors;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (follows(i, *dim)) {
        batched = true;
      } else if (parts[i] == second_.arguments[0].tensors[i] && *dim < parts[i].sizes.size()) {
        fixed = parts[i].sizes[*dim];
      }
    }
    return batched ? fixed : std::nullopt;
  }

 private:
  static const Shape& input(const Event& event, std::size_t index = 0) {
    return event.arguments[0].tensors[index].sizes;
  }

  bool has_tensors() const {
    return !first_.arguments.empty() && !first_.arguments[0].tensors.empty() &&
           first_.arguments[0].tensors.size() == second_.arguments[0].tensors.size();
  }

  bool follows(std::size_t tensor, std::size_t dim) const {
    return follows_batch(a_, input(first_, tensor), b_, input(second_, tensor), dim);
  }

  /// The first number in the argument, if the batch size does not change it.
  std::optional<std::int64_t> constant(std::size_t argument) const {
    if (argument >= first_.arguments.size()) return std::nullopt;
    const std::vector<std::int64_t>& a = first_.arguments[argument].numbers;
    const std::vector<std::int64_t>& b = second_.arguments[argument].numbers;
    return a.empty() || b.empty() || a[0] != b[0] ? std::nullopt : std::optional(a[0]);
  }

  std::optional<std::size_t> dimension(std::size_t argument) const {
    const std::optional<std::int64_t> dim = constant(argument);
    if (!dim) return std::nullopt;
    return static_cast<std::size_t>(*dim < 0 ? *dim + std::ssize(input(first_)) : *dim);
  }

  /// `x.view(steps, 2, -1)`, where the batch comes second.
  std::optional<std::int64_t> reshaped_after_sequence() const {
    if (!follows(0, 1) || first_.results.empty() || second_.results.empty()) return std::nullopt;
    const Shape& a = first_.results[0].tensors.at(0).sizes;
    const Shape& b = second_.results[0].tensors.at(0).sizes;
    const bool kept =
        a.size() > 2 && a.size() == b.size() && a[0] == input(first_)[0] && a[0] == b[0];
    return kept && a[1] == b[1] && a[1] > 1 ? std::optional(a[1]) : std::nullopt;
  }

  std::optional<std::int64_t> asked_rows() const {
    const std::optional<std::int64_t> rows = constant(1);
    return rows && *rows > 0 ? std::optional(samples_in(*rows)) : std::nullopt;
  }

  /// The input may have several rows for each sample, such as one for each attention head.
  std::int64_t samples_in(std::int64_t rows) const {
    const std::int64_t per_sample = std::max<std::int64_t>(input(first_)[0] / a_.batch_size, 1);
    return rows % per_sample == 0 ? rows / per_sample : rows;
  }

  const Trace& a_;
  const Trace& b_;
  const Event& first_;
  const Event& second_;
};

}  // namespace

std::vector<Suspect> find_suspects(const Trace& a, const Trace& b) {
  std::vector<Suspect> suspects;
  std::optional<std::size_t> picker;
  for (std::size_t i = 0; i < std::min(a.events.size(), b.events.size()); ++i) {
    const Pair pair(a, b, i);
    if (const auto size = pair.reshaped_to())
      suspects.push_back({Suspect::Deed::reshapes, i, *size});
    if (const auto size = pair.joined_to()) suspects.push_back({Suspect::Deed::joins, i, *size});
    if (const auto size = pair.picked()) {
      // An unrolled loop picks one sample after another, and the last tells how many it expects.
      if (!picker) {
        picker = suspects.size();
        suspects.push_back({Suspect::Deed::picks, i, 0});
      }
      Suspect& suspect = suspects[*picker];
      if (*size > suspect.batch_size) suspect = {Suspect::Deed::picks, i, *size};
    }
  }
  std::erase_if(suspects, [](const Suspect& suspect) {
    return suspect.batch_size < 1 || suspect.batch_size > largest_batch_size;
  });
  return suspects;
}

bool follows_batch(const Trace& a, const Shape& in_a, const Trace& b, const Shape& in_b,
                   std::size_t dim) {
  return in_a.size() == in_b.size() && dim < in_a.size() && in_a[dim] > 0 &&
         in_a[dim] * b.batch_size == in_b[dim] * a.batch_size;
}

bool is_reshape(const Event& event) {
  return event.op == "view" || event.op == "reshape" || event.op == "unsafe_view";
}

}  // namespace shardprof
