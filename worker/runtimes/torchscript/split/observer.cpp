#include "worker/runtimes/torchscript/split/observer.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include "common/error.hpp"
#include "worker/runtimes/torchscript/script/retarget.hpp"
#include "worker/runtimes/torchscript/split/operators.hpp"
#include "worker/tensors/error_text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

namespace prim = c10::prim;

Operand operand_of(const c10::IValue& value) {
  if (value.isInt()) return {.numbers = {value.toInt()}};
  if (value.isIntList()) return {.numbers = value.toIntVector()};
  Operand operand;
  if (value.isObject()) return operand;
  for (const at::Tensor& tensor : tensors_in(value)) {
    // A nested tensor has no sizes to ask for.
    if (!tensor.is_nested()) operand.tensors.push_back(describe(tensor));
  }
  return operand;
}

/// Python checks this and a trace does not, so the kernel would read beyond the state, or ignore
/// it.
void check_recurrent_state(const Event& event, c10::ArrayRef<c10::IValue> arguments) {
  const bool recurrent = event.op == "lstm" || event.op == "gru" || event.op.starts_with("rnn_");
  if (!recurrent || event.arguments.size() < 2 || !arguments.back().isBool()) return;
  const Shape& input = event.arguments[0].tensors.at(0).sizes;
  const Shape& state = event.arguments[1].tensors.at(0).sizes;
  if (input.size() != 3 || state.size() != 3) return;
  const std::int64_t samples = input[arguments.back().toBool() ? 0 : 1];  // batch_first
  if (samples != state[1]) {
    throw Error(c10::str("its state is for ", state[1], " samples, but it is given ", samples));
  }
}

/// Is told of each operator's arguments, and then of its results.
class ShapeLog : public torch::CustomClassHolder {
 public:
  ShapeLog(const std::vector<Event>& events, Trace& trace) : events_(events), trace_(trace) {}

  void record(c10::ArrayRef<c10::IValue> values) {
    running_ = !running_;
    if (running_) trace_.events.push_back(events_.at(trace_.events.size()));
    Event& event = trace_.events.back();
    (running_ ? event.arguments : event.results) = c10::fmap(values, operand_of);
    if (running_) check_recurrent_state(event, values);
  }

 private:
  const std::vector<Event>& events_;
  Trace& trace_;
  bool running_ = false;
};

c10::Symbol recording_operator() {
  static const jit::RegisterOperators registered({jit::Operator(
      "shardprof::record(Any recorder, ...) -> ()",
      [](jit::Stack& stack) {
        const auto count = static_cast<std::size_t>(jit::pop(stack).toInt());
        const c10::ArrayRef<c10::IValue> arguments = jit::last(stack, count);
        c10::static_intrusive_pointer_cast<ShapeLog>(arguments.front().toCapsule())
            ->record(arguments.slice(1));
        jit::drop(stack, count);
      },
      c10::AliasAnalysisKind::CONSERVATIVE)});
  return c10::Symbol::fromQualString("shardprof::record");
}

/// A copy of the graph that takes a `Recorder` last. Adds what it will record to `events`.
std::shared_ptr<jit::Graph> instrument(const FlatModel& model, std::vector<Event>& events) {
  const std::shared_ptr<jit::Graph> graph = model.graph->copy();
  jit::Value* recorder = graph->addInput()->setType(c10::AnyType::get());
  const auto recording = [&](c10::ArrayRef<jit::Value*> values) {
    jit::Node* node = graph->create(recording_operator(), {recorder}, /*num_outputs=*/0);
    for (jit::Value* value : values) node->addInput(value);
    return node;
  };
  const std::vector<jit::Node*> copies(graph->nodes().begin(), graph->nodes().end());
  std::size_t index = 0;
  for (const jit::Node* node : model.graph->nodes()) {
    if (node->kind() != prim::Constant && node->kind() != prim::GetAttr) {
      events.push_back({.node = index, .op = operator_name(node), .place = place_of(model, node)});
      recording(copies[index]->inputs())->insertBefore(copies[index]);
      recording(copies[index]->outputs())->insertAfter(copies[index]);
    }
    ++index;
  }
  retarget_to_cpu(*graph);
  return graph;
}

/// The part of `large` that has the sizes of `small`; undefined if there is none.
at::Tensor leading_part(at::Tensor large, const at::Tensor& small) {
  if (large.dim() != small.dim() || large.layout() != at::kStrided) return {};
  for (std::int64_t dim = 0; dim < small.dim(); ++dim) {
    if (large.size(dim) < small.size(dim)) return {};
    large = large.narrow(dim, 0, small.size(dim));
  }
  return large;
}

/// Whether an output is the same again, of those that `mixes_samples` compares.
bool repeats(const at::Tensor& first, const at::Tensor& second) {
  if (first.layout() != at::kStrided || !first.is_floating_point()) return true;
  return first.sizes() == second.sizes() && first.allclose(second, 1e-5, 1e-8, /*equal_nan=*/true);
}

}  // namespace

Observer::Observer(const FlatModel& model, const ModelInputs& inputs)
    : module_(model.module), inputs_(inputs), code_(instrument(model, events_), "forward") {}

c10::IValue Observer::run(std::vector<c10::IValue> arguments, Trace& trace) const {
  const at::NoGradGuard no_autograd;
  jit::Stack stack = bind_arguments(module_.get_method("forward").function().getSchema(),
                                    c10::ivalue::Tuple::create(std::move(arguments)));
  trace.inputs = describe_tensors(c10::ivalue::Tuple::create(stack));
  stack.insert(stack.begin(), module_._ivalue());
  stack.push_back(c10::IValue::make_capsule(c10::make_intrusive<ShapeLog>(events_, trace)));
  try {
    jit::InterpreterState(code_).run(stack);
  } catch (const std::exception& error) {
    if (trace.events.empty()) throw;
    trace.failure = cause_of(error);
    return {};
  }
  trace.outputs = operand_of(stack.back()).tensors;
  return stack.back();
}

Trace Observer::run(std::int64_t batch_size) const {
  Trace trace{.batch_size = batch_size};
  run(inputs_.at(batch_size), trace);
  return trace;
}

bool Observer::mixes_samples(std::int64_t batch_size) const {
  // The arguments are made anew for each run, which may write to them.
  const auto outputs_for = [&](std::int64_t samples) {
    const std::vector<c10::IValue> arguments = inputs_.at(samples);
    const std::vector<at::Tensor> sources =
        tensors_in(c10::ivalue::Tuple::create(inputs_.at(batch_size + 1)));
    auto source = sources.begin();
    for (const at::Tensor& target : tensors_in(c10::ivalue::Tuple::create(arguments))) {
      target.copy_(leading_part(*source++, target));
    }
    Trace unused;
    return tensors_in(run(arguments, unused));
  };
  // Noise or changing state would pass for mixing. Two runs alone would not show noise that is
  // rare, such as stochastic depth.
  const at::Generator& random = at::detail::getDefaultCPUGenerator();
  const at::Tensor random_state = random.get_state();
  const std::vector<at::Tensor> before = outputs_for(batch_size);
  if (!random.get_state().equal(random_state)) return false;
  if (!std::ranges::equal(before, outputs_for(batch_size), repeats)) return false;

  const std::vector<at::Tensor> after = outputs_for(batch_size + 1);
  for (std::size_t i = 0; i < std::min(before.size(), after.size()); ++i) {
    const at::Tensor same_samples = leading_part(after[i], before[i]);
    if (!same_samples.defined() || !same_samples.is_floating_point()) continue;
    // Kernels round differently at different batch sizes.
    const double tolerance = same_samples.element_size() <= 2 ? 5e-2 : 1e-3;
    if (same_samples.numel() > 0 && same_samples.sub(before[i]).abs().max().item<double>() >
                                        tolerance * before[i].abs().max().item<double>()) {
      return true;
    }
  }
  return false;
}

}  // namespace shardprof
