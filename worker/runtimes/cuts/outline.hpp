// A model as a line of steps and the module calls that span them: all that choosing cuts needs.
//
// A step is an operation that runs where it stands. Position p lies just before step p, so a cut
// at p puts that step first in the later layer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardprof {

/// The steps [begin, end).
struct Span {
  std::size_t begin = 0;
  std::size_t end = 0;

  bool empty() const { return begin >= end; }
  bool holds(const Span& inner) const { return begin <= inner.begin && inner.end <= end; }
};

/// The operator that a whole `nn.TransformerEncoderLayer` can become.
constexpr const char* fused_encoder_layer = "transformer_encoder_layer_fwd";

struct Step {
  std::string op;  // "linear": without its namespace or the marks of a variant
  /// How many matrix products, convolutions and the like it runs, which is where time goes.
  std::size_t work = 0;
  bool has_weights = false;
  std::string weight;              // the path of one, if the model names it
  std::vector<std::size_t> reads;  // indices of flows
  std::string module;              // whose own code it is in
  std::uint64_t weights_bytes = 0;
};

/// A value that holds tensors and is an argument of the model or the result of a step.
struct Flow {
  std::size_t from = 0;  // the first position at which it exists
  /// In order. The number of steps stands for the model's output.
  std::vector<std::size_t> readers;
  std::uint64_t size = 0;  // measured or estimated, so only comparisons mean anything
};

/// One call of a module.
struct Call {
  std::string module;      // dotted path, as in Python's named_modules()
  std::string type;        // its class
  std::size_t parent = 0;  // index of the call that makes this one
  Span span;
  /// In a branch or loop that depends on the input. That is one step, so the span is empty.
  bool guarded = false;
  bool has_weights = false;
  /// Of a list's member that is never called itself, but whose parts run one after another.
  bool implied = false;
};

/// The steps from `first` to `last` must stay in one layer.
struct Barrier {
  std::size_t first = 0;
  std::size_t last = 0;
  std::string reason;
};

struct Outline {
  std::vector<std::string> modules;  // every submodule, called or not
  /// In the order in which they start. The first is the model's own, with an empty path.
  std::vector<Call> calls;
  std::vector<Barrier> barriers;
  std::vector<Step> steps;
  std::vector<Flow> flows;
  /// Every parameter and buffer by its path, with the first step that reads it by that path.
  std::map<std::string, std::optional<std::size_t>> weights;
};

/// Where layers start, each with its name if whatever chose it knows one.
using Starts = std::map<std::size_t, std::string>;

/// Adds the implied calls.
std::vector<Call> with_implied_calls(const std::vector<Call>& calls);

/// Whether the path ends in an index, as those of a `ModuleList`'s or `Sequential`'s members do.
bool is_numbered(const std::string& module);
std::string owner_of(const std::string& module);

/// Indices of the calls that `parent` makes and that compute something.
std::vector<std::size_t> children_of(const Outline& outline, std::size_t parent);
/// Indices of the outermost calls that compute something and lie within the span, the model's
/// own excepted.
std::vector<std::size_t> calls_within(const Outline& outline, Span span);

bool is_lookup(const Step& step);
bool is_control_flow(const Step& step);
/// Multiplies activations by each other rather than by weights, or is a fused attention.
bool is_attention(const Step& step);

std::size_t work_in(const Outline& outline, Span span);
bool any_step(const Outline& outline, Span span, bool (*test)(const Step&));
bool has_weights(const Outline& outline, Span span);
/// Does work or looks up embeddings, unlike norms, activations and reshaping.
bool is_substantial(const Outline& outline, Span span);

/// For each step from `source.begin` up to `end`, whether it depends on the work in `source`.
std::vector<bool> dependents_of(const Outline& outline, Span source, std::size_t end);
/// Whether work in `later` needs the result of work in `earlier`, rather than running beside it.
bool feeds(const Outline& outline, Span earlier, Span later);

const Barrier* barrier_at(const Outline& outline, std::size_t position);

// Residual connections, `x + f(x)`: the units of a transformer, whatever its modules are called.

/// Each spans from where `x` exists to the sum. They are in the order of their sums.
using Residuals = std::vector<Span>;

/// Those whose `f` does work.
Residuals find_residuals(const Outline& outline);

/// Where the layer for `part` starts, at `floor` or later: a norm that precedes it within a
/// residual connection belongs to it.
std::size_t start_with_residual(const Outline& outline, const Residuals& residuals, Span part,
                                std::size_t floor);

/// Where that layer ends, at `ceiling` or earlier: so does the sum that follows it.
std::size_t end_with_residual(const Outline& outline, const Residuals& residuals, Span part,
                              std::size_t ceiling);

}  // namespace shardprof
