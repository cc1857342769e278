#include "worker/runtimes/cuts/batch_sizes.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>

namespace shardprof {
namespace {

// Operators that treat the batch as if its size were a constant.

/// Correct models have these too, so only their effect on the output counts.
struct Assumption {
  enum class Kind { reshapes, picks, joins };

  Kind kind = Kind::reshapes;
  std::size_t event = 0;
  std::int64_t batch_size = 0;  // that it takes for granted
};

/// A slice that ends later than this means "to the end".
constexpr std::int64_t largest_batch_size = 1024;

/// Whether the dimension is in proportion to the batch size, given a tensor in each trace.
bool follows_batch(const Trace& a, const Shape& in_a, const Trace& b, const Shape& in_b,
                   std::size_t dim) {
  return in_a.size() == in_b.size() && dim < in_a.size() && in_a[dim] > 0 &&
         in_a[dim] * b.batch_size == in_b[dim] * a.batch_size;
}

bool is_reshape(const Event& event) {
  return event.op == "view" || event.op == "reshape" || event.op == "unsafe_view";
}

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

/// From traces at two batch sizes, as far as both get; in the order in which they run.
std::vector<Assumption> find_assumptions(const Trace& a, const Trace& b) {
  std::vector<Assumption> assumptions;
  std::optional<std::size_t> picker;
  for (std::size_t i = 0; i < std::min(a.events.size(), b.events.size()); ++i) {
    const Pair pair(a, b, i);
    if (const auto size = pair.reshaped_to())
      assumptions.push_back({Assumption::Kind::reshapes, i, *size});
    if (const auto size = pair.joined_to())
      assumptions.push_back({Assumption::Kind::joins, i, *size});
    if (const auto size = pair.picked()) {
      // An unrolled loop picks one sample after another, and the last tells how many it expects.
      if (!picker) {
        picker = assumptions.size();
        assumptions.push_back({Assumption::Kind::picks, i, 0});
      }
      Assumption& assumption = assumptions[*picker];
      if (*size > assumption.batch_size) assumption = {Assumption::Kind::picks, i, *size};
    }
  }
  std::erase_if(assumptions, [](const Assumption& assumption) {
    return assumption.batch_size < 1 || assumption.batch_size > largest_batch_size;
  });
  return assumptions;
}

/// The smallest that always do: at 1, `squeeze` drops the batch and broadcasting hides mistakes.
constexpr std::int64_t small_size = 2;
constexpr std::int64_t large_size = 3;
constexpr std::array<std::int64_t, 5> common_sizes = {1, 4, 8, 16, 32};
/// Sizes that are only guessed from an operator's arguments are tried up to this one.
constexpr std::int64_t largest_guess = 128;

/// Of the output's tensors.
struct Scaling {
  bool all_follow = true;             // each has a dimension in proportion to the batch
  bool ragged = false;                // the first dimension of one grows, but not in proportion
  std::set<std::int64_t> fixed_rows;  // first dimensions that stay the same
};

Scaling scaling_of(const Trace& a, const Trace& b) {
  if (a.outputs.size() != b.outputs.size()) return {.all_follow = false};
  Scaling scaling;
  for (std::size_t i = 0; i < a.outputs.size(); ++i) {
    const Shape& in_a = a.outputs[i].sizes;
    const Shape& in_b = b.outputs[i].sizes;
    bool follows = false;
    for (std::size_t dim = 0; dim < in_a.size(); ++dim) {
      follows = follows || follows_batch(a, in_a, b, in_b, dim);
    }
    scaling.all_follow = scaling.all_follow && follows;
    if (in_a.empty() || in_b.empty() || follows_batch(a, in_a, b, in_b, 0)) continue;
    if (in_a[0] == in_b[0]) scaling.fixed_rows.insert(in_a[0]);
    scaling.ragged = scaling.ragged || in_a[0] != in_b[0];
  }
  return scaling;
}

/// Every dimension is fixed or follows the batch, as the outputs do, and none is assumed.
bool scales_plainly(const Trace& a, const Trace& b) {
  const auto scales = [&](const TensorInfo& in_a, const TensorInfo& in_b) {
    if (in_a.sizes.size() != in_b.sizes.size()) return false;
    for (std::size_t dim = 0; dim < in_a.sizes.size(); ++dim) {
      if (in_a.sizes[dim] != in_b.sizes[dim] && !follows_batch(a, in_a.sizes, b, in_b.sizes, dim))
        return false;
    }
    return true;
  };
  const auto operands_scale = [&](const Operand& in_a, const Operand& in_b) {
    return std::ranges::equal(in_a.tensors, in_b.tensors, scales);
  };
  const auto results_scale = [&](const Event& in_a, const Event& in_b) {
    return std::ranges::equal(in_a.results, in_b.results, operands_scale);
  };
  return a.finished() && scaling_of(a, b).all_follow && find_assumptions(a, b).empty() &&
         std::ranges::equal(a.events, b.events, results_scale);
}

/// These take any number of samples, so if one fails it is for another dimension.
bool ignores_batch(const Event& event) {
  return event.op == "linear" || event.op.starts_with("conv") || event.op.ends_with("_norm") ||
         event.op == "embedding" || event.op.find("pool") != std::string::npos;
}

/// `view(-1, n)`.
bool infers_rows(const Event& reshape) {
  const std::vector<std::int64_t>& sizes = reshape.arguments.at(1).numbers;
  return sizes.size() > 1 && sizes[0] < 0;
}

/// The first dimension of the operand's first tensor; 0 if there is none.
std::int64_t rows_of(const std::vector<Operand>& operands) {
  if (operands.empty() || operands[0].tensors.empty()) return 0;
  const Shape& sizes = operands[0].tensors[0].sizes;
  return sizes.empty() ? 0 : sizes[0];
}

/// To how many samples the operator that `failed` at a batch broadcasts a single one; else 0.
std::int64_t broadcast_size(const Trace& single, const Trace& failed) {
  if (single.events.size() < failed.events.size()) return 0;
  const Event& failing = failed.events.back();
  const Event& passing = single.events[failed.events.size() - 1];
  if (is_reshape(passing) || rows_of(passing.results) == 0) return 0;
  const Shape& result = passing.results[0].tensors[0].sizes;
  for (std::size_t i = 0; i < passing.arguments.size(); ++i) {
    if (passing.arguments[i].tensors.empty() || failing.arguments[i].tensors.empty()) continue;
    const Shape& one = passing.arguments[i].tensors[0].sizes;
    const Shape& many = failing.arguments[i].tensors[0].sizes;
    // Broadcasting aligns the last dimensions.
    for (std::size_t back = 1; back <= std::min(one.size(), result.size()); ++back) {
      const std::size_t dim = one.size() - back;
      const std::int64_t size = result[result.size() - back];
      if (one[dim] == 1 && size > 1 && follows_batch(single, one, failed, many, dim)) return size;
    }
  }
  return 0;
}

std::string where(const Event& event) { return event.op + " in " + event.place; }

class Search {
 public:
  Search(const Experiments& model, std::int64_t hint) : model_(model), hint_(hint) {}

  BatchSizes run() {
    const Trace& small = at(small_size);
    // Most models pass this test, which takes less time and memory than a larger batch would.
    if (small.finished() && scales_plainly(at(1), small)) return {{1, small_size}, small};
    const Trace& large = at(large_size);
    if (small.finished() && large.finished()) {
      return find_harm(small, large).value_or(BatchSizes{{small_size, large_size}, small});
    }
    const Trace& failed = small.finished() ? large : small;
    for (const std::int64_t size : guesses(small, large)) {
      if (!at(size).finished()) continue;
      // One sample fits a constant that was made for any number of them.
      const std::int64_t meant = size == 1 ? broadcast_size(at(1), failed) : 0;
      return judge(at(meant > 0 && at(meant).finished() ? meant : size), failed);
    }
    return {.trace = failed};
  }

 private:
  const Trace& at(std::int64_t size) {
    const auto found = traces_.find(size);
    return found != traces_.end() ? found->second : traces_[size] = model_.run(size);
  }

  BatchSizes fixed(std::int64_t size, const Event& cause, const std::string& effect) {
    const std::string number = std::to_string(size);
    return {{size},
            at(size),
            "batch size " + number + " is baked into " + where(cause) + ", so at other sizes " +
                "the model " + effect + "; profile with -b " + number +
                ", or take the size from the input, as in x.size(0), and trace again"};
  }

  /// What goes wrong beyond the assumed batch size; empty if nothing does.
  std::string harm_of(const Assumption& assumption) {
    const std::int64_t size = std::max(assumption.batch_size, small_size);
    if (!at(assumption.batch_size).finished() || !at(size).finished()) return "";
    if (!at(size + 1).finished()) return assumption.batch_size > 1 ? "fails" : "";
    const Scaling scaling = scaling_of(at(size), at(size + 1));
    const char* const misshapen = "gives shapes that do not follow the batch";
    if (assumption.kind == Assumption::Kind::joins) return scaling.ragged ? misshapen : "";
    if (scaling.fixed_rows.contains(assumption.batch_size)) return misshapen;
    // Honest models read the first sample, or flatten the batch to reduce over it.
    if (assumption.batch_size == 1 &&
        (assumption.kind == Assumption::Kind::picks || !scaling.all_follow)) {
      return "";
    }
    if (!scaling.all_follow) return misshapen;
    return model_.mixes_samples(size) ? "mixes up samples" : "";
  }

  std::optional<BatchSizes> find_harm(const Trace& a, const Trace& b) {
    std::set<std::pair<Assumption::Kind, std::int64_t>> cleared;
    for (const Assumption& assumption : find_assumptions(a, b)) {
      if (!cleared.emplace(assumption.kind, assumption.batch_size).second) continue;
      const std::string harm = harm_of(assumption);
      if (!harm.empty()) return fixed(assumption.batch_size, a.events[assumption.event], harm);
    }
    return std::nullopt;
  }

  /// For a model that works at one size and fails at another.
  BatchSizes judge(const Trace& working, const Trace& failed) {
    const std::int64_t size = working.batch_size;
    const Event& failing = failed.events.back();
    const std::vector<Assumption> assumptions = find_assumptions(working, failed);
    const auto cause = std::ranges::find(assumptions, size, &Assumption::batch_size);
    if (cause != assumptions.end()) return fixed(size, working.events[cause->event], "fails");
    if (is_reshape(failing) && infers_rows(failing)) {
      const Shape& sizes =
          working.events.at(failed.events.size() - 1).results.at(0).tensors.at(0).sizes;
      if (sizes.size() > 2 && sizes[1] == size) return fixed(size, failing, "fails");
      // Samples of the wrong size fill whole rows at some batch sizes, by chance.
      if (sizes.at(0) % size != 0) return {.trace = failed};
    }
    const Trace& doubled = at(2 * size);
    if (!doubled.finished()) return fixed(size, failing, "fails");
    if (const std::optional<BatchSizes> verdict = find_harm(working, doubled)) return *verdict;

    return {{size, 2 * size},
            working,
            "the model fails at batch size " + std::to_string(failed.batch_size) + ", at " +
                where(failing) + "; profile with a multiple of " + std::to_string(size)};
  }

  /// Sizes that might work, the likeliest first.
  std::vector<std::int64_t> guesses(const Trace& small, const Trace& large) const {
    std::vector<std::int64_t> sizes = {small_size, large_size};
    if (hint_ > 0) sizes.push_back(hint_);
    const std::vector<Assumption> assumptions = find_assumptions(small, large);
    for (const Assumption& assumption : assumptions) {
      if (assumption.batch_size <= largest_guess) sizes.push_back(assumption.batch_size);
    }
    if (small.finished() || large.finished()) return sizes;
    if (assumptions.empty() && ignores_batch(small.events.back())) return sizes;
    if (const std::string& op = small.events.back().op; op == "select" || op == "ListUnpack") {
      // The arguments of an unrolled loop do not say how many samples it expects.
      for (std::int64_t size = large_size; size < common_sizes.back(); ++size)
        sizes.push_back(size);
    }
    sizes.insert(sizes.end(), common_sizes.begin(), common_sizes.end());
    // A message that is the same at both sizes is not about the batch.
    if (small.failure == large.failure) return sizes;
    add_sizes_named_by(small.events.back(), sizes);
    return sizes;
  }

  /// The batch is the first dimension, or in recurrent and attention layers the second.
  static void add_sizes_named_by(const Event& event, std::vector<std::int64_t>& sizes) {
    const auto add = [&](const Shape& numbers) {
      for (std::size_t i = 0; i < std::min<std::size_t>(numbers.size(), 2); ++i) {
        if (numbers[i] > 0 && numbers[i] <= largest_guess) sizes.push_back(numbers[i]);
      }
    };
    for (const Operand& argument : event.arguments) {
      add(argument.numbers);
      for (const TensorInfo& tensor : argument.tensors) add(tensor.sizes);
    }
  }

  const Experiments& model_;
  std::int64_t hint_;
  std::map<std::int64_t, Trace> traces_;
};

/// What the operator's weight says of its input; empty unless that is what is wrong.
std::string expected_shape(const Event& event) {
  if (event.arguments.size() < 2 || event.arguments[0].tensors.size() != 1 ||
      event.arguments[1].tensors.size() != 1) {
    return "";
  }
  const Shape& given = event.arguments[0].tensors[0].sizes;
  const Shape& weight = event.arguments[1].tensors[0].sizes;
  if (event.op != "linear" || given.empty() || weight.size() != 2 || given.back() == weight[1]) {
    return "";
  }
  Shape expected = given;
  expected.back() = weight[1];
  return to_string(expected);
}

}  // namespace

BatchSizes find_batch_sizes(const Experiments& model, std::int64_t hint) {
  return Search(model, hint).run();
}

std::string explain_extra_rows(const Trace& trace) {
  std::set<std::int64_t> rows;  // that reach the output from the event in hand
  for (const TensorInfo& output : trace.outputs) {
    if (output.sizes.empty()) continue;
    const std::int64_t count = output.sizes[0];
    if (count > trace.batch_size && count % trace.batch_size == 0) rows.insert(count);
  }
  for (auto event = trace.events.rbegin(); event != trace.events.rend(); ++event) {
    const std::int64_t given = rows_of(event->arguments);
    const std::int64_t made = rows_of(event->results);
    if (given != trace.batch_size || !rows.contains(made)) continue;
    if (is_reshape(*event) && infers_rows(*event)) {
      return where(*event) + " turns " + to_string(event->arguments[0].tensors[0].sizes) +
             " into " + to_string(event->results[0].tensors[0].sizes) + ", so the output has " +
             std::to_string(made / given) + " rows for each sample";
    }
    // These rows start here, so any like them before were folded back.
    rows.erase(made);
  }
  return "";
}

std::string explain_failure(const Trace& trace) {
  const Event& event = trace.events.back();
  const std::string expected = expected_shape(event);
  // LibTorch's own words for a linear layer describe a matrix product that the user never wrote.
  if (!expected.empty()) {
    return where(event) + " expected " + expected + " but was given " +
           to_string(event.arguments[0].tensors[0].sizes);
  }
  // A branch that fails is a check that the model makes itself.
  return (event.op == "If" ? event.place : where(event)) + " fails: " + trace.failure;
}

}  // namespace shardprof
