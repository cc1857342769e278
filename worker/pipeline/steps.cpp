#include "worker/pipeline/steps.hpp"

#include <c10/core/GradMode.h>

#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

/// As a tuple, with None where there is no gradient.
c10::IValue value_of(const Gradients& gradients) {
  return c10::ivalue::Tuple::create(c10::fmap(gradients, [](const at::Tensor& gradient) {
    return gradient.defined() ? c10::IValue(gradient) : c10::IValue();
  }));
}

Gradients gradients_in(const c10::IValue& value) {
  return c10::fmap(value.toTupleRef().elements().vec(), [](const c10::IValue& item) {
    return item.isTensor() ? item.toTensor() : at::Tensor();
  });
}

/// A view of its elements, in the order in which they lie in memory.
at::Tensor flat_gradient(const at::Tensor& weight) {
  return weight.grad().as_strided({weight.numel()}, {1});
}

msg::GradientDigest digest_of(const TrainedWeight& weight) {
  // A prime, so that no sum is along a row or a column, where gradients often cancel.
  constexpr std::int64_t count = 61;
  constexpr std::int64_t piece = count << 12;
  const at::Tensor all = flat_gradient(weight.tensor);
  at::Tensor sums = all.new_zeros({count}, at::TensorOptions(at::kCPU).dtype(at::kDouble));
  double squares = 0;
  for (std::int64_t start = 0; start < all.numel(); start += piece) {
    const at::Tensor part = all.slice(0, start, start + piece).cpu().to(at::kDouble);
    const std::int64_t whole = part.numel() / count * count;
    sums.add_(part.narrow(0, 0, whole).view({whole / count, count}).sum(0));
    sums.narrow(0, 0, part.numel() - whole).add_(part.slice(0, whole));
    squares += part.dot(part).item<double>();
  }
  const double* values = sums.const_data_ptr<double>();
  return {weight.name, {values, values + count}, std::sqrt(squares)};
}

std::vector<msg::GradientDigest> digests_of(const Trainer& trainer) {
  return c10::fmap(trainer.weights(), [](const TrainedWeight& one) { return digest_of(one); });
}

/// The queues do the transfers and the waiting, so a stage acts only on the other kinds.
std::vector<Action> actions_of(const msg::Train& train, std::size_t stage) {
  std::vector<Action> actions =
      step_actions(train.schedule, train.microbatches, static_cast<int>(train.stages),
                   c10::fmap(train.tied, [](const msg::TiedWeight& one) { return one.stages; }));
  std::erase_if(actions, [&](const Action& one) { return std::cmp_not_equal(one.stage, stage); });
  actions.shrink_to_fit();
  return actions;
}

}  // namespace

Steps::Steps(Shard& shard, Device& device, const std::vector<msg::LayerFile>& files,
             const msg::Stream& request, Queues& queues, MakeMicrobatch microbatch)
    : schedule_(request.train.value()),
      stage_(request.stage),
      actions_(actions_of(schedule_, stage_)),
      device_(device),
      queues_(queues),
      microbatch_(std::move(microbatch)),
      trainer_(shard, device, files, is_last(), schedule_.optimizer) {}

double Steps::timed(const std::function<void()>& work) {
  tick_();
  const double seconds = seconds_on(device_, work);
  tick_();
  return seconds;
}

double Steps::forward(int number) {
  const c10::AutoGradMode with_autograd(true);
  QueueReceiver* before = stage_ > 0 ? &queues_.from.at(stage_ - 1) : nullptr;
  const c10::IValue input = before != nullptr ? before->receive() : microbatch_(number);
  if (last_input_.isNone())
    last_input_ = detached(map_tensors(input, [](const at::Tensor& one) { return one.clone(); }));
  const bool recomputes = std::ranges::count(schedule_.recomputing, stage_) > 0;
  c10::IValue output;
  const double seconds = timed([&] {
    held_.push_back(trainer_.forward(device_.copy_in(input), number, recomputes));
    output = device_.copy_out(held_.back().output);
  });
  if (before != nullptr) before->release();
  if (is_last()) {
    loss_ += output.toTensor().item<double>() / schedule_.microbatches;
  } else {
    queues_.to.at(stage_ + 1).send(output);
  }
  return seconds;
}

double Steps::backward() {
  QueueReceiver* after = is_last() ? nullptr : &queues_.from.at(stage_ + 1);
  const c10::IValue given = after != nullptr
                                ? after->receive()
                                : value_of(trainer_.loss_gradient(schedule_.microbatches));
  c10::IValue found;
  const double seconds = timed([&] {
    found = device_.copy_out(value_of(
        trainer_.backward(std::move(held_.front()), gradients_in(device_.copy_in(given)))));
    held_.pop_front();
  });
  if (stage_ > 0) queues_.to.at(stage_ - 1).send(found);
  if (after != nullptr) after->release();  // only now, as a gradient may have passed straight on
  return seconds;
}

/// Every holder adds them in the same order, so that their weights stay equal.
void Steps::add_up_tied(const msg::TiedWeight& tied) {
  const auto weight = std::ranges::find(trainer_.weights(), tied.name, &TrainedWeight::name);
  if (weight == trainer_.weights().end())
    throw Error("the results say that " + tied.name + " is trained, but it is not; profile again");
  const at::Tensor all = flat_gradient(weight->tensor);
  for (const at::Tensor& piece : all.split(exchange_piece_bytes / all.element_size())) {
    const at::Tensor own = piece.to(at::kCPU, piece.scalar_type(), false, /*copy=*/true);
    for (const std::size_t other : tied.stages) {
      if (other != stage_) queues_.to.at(other).send(own);
    }
    piece.zero_();
    for (const std::size_t other : tied.stages) {
      const at::Tensor part = other == stage_ ? own : queues_.from.at(other).receive().toTensor();
      timed([&] { piece.add_(part.to(piece.device())); });
      if (other != stage_) queues_.from.at(other).release();
    }
  }
}

void Steps::run(StageClocks& clocks, msg::Streamed& reply) {
  tick_ = [&] { clocks.tick(stage_); };
  const auto start = std::chrono::steady_clock::now();
  const int count = schedule_.microbatches;
  msg::Trained& times = reply.trained;
  const std::size_t earlier = reply.pass_s.size();
  for (const Action& action : actions_) {
    if (action.kind == Action::Kind::forward) {
      times.forward_s.push_back(forward(steps_ * count + action.item));
    } else if (action.kind == Action::Kind::backward) {
      reply.pass_s.push_back(times.forward_s.at(earlier + action.item) + backward());
    } else if (action.kind == Action::Kind::exchange) {
      add_up_tied(schedule_.tied.at(action.item));
    } else if (action.kind == Action::Kind::optimizer) {
      if (steps_++ == 0)
        times.first = {is_last() ? std::optional(loss_) : std::nullopt, digests_of(trainer_)};
      times.optimizer_s.push_back(timed([&] { trainer_.update(); }));
    }
  }

  if (!is_last()) {
    queues_.from.at(stage_ + 1).receive();
    queues_.from.at(stage_ + 1).release();
  }
  if (stage_ > 0) queues_.to.at(stage_ - 1).send(c10::IValue());
  times.step_s.push_back(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

double Steps::time_alone() {
  const double seconds = trainer_.timed_pass(last_input_).time.total_s;
  trainer_.clear_gradients();
  return seconds;
}

msg::FirstStep train_unsplit(const Runtime& runtime, const msg::TrainUnsplit& request,
                             const MakeMicrobatch& microbatch) {
  const std::unique_ptr<Device> device = open_device(request.device);
  const std::size_t parts = request.parts.size();
  const int count = request.microbatches;
  const auto with_part = [&](std::size_t part, const std::function<void(Trainer&)>& work) {
    const std::unique_ptr<Shard> shard = load_onto(*device, runtime, request.parts[part]);
    Trainer trainer(*shard, *device, request.parts[part], part + 1 == parts, std::nullopt);
    work(trainer);
  };
  std::vector<std::vector<c10::IValue>> inputs(parts);  // by part, and then by microbatch
  const auto forward = [&](Trainer& trainer, std::size_t part, int number) {
    const c10::AutoGradMode with_autograd(true);
    return trainer.forward(device->copy_in(part == 0 ? microbatch(number) : inputs[part][number]),
                           number, /*recomputes=*/false);
  };
  for (std::size_t part = 0; part + 1 < parts; ++part) {
    with_part(part, [&](Trainer& trainer) {
      for (int number = 0; number < count; ++number)
        inputs[part + 1].push_back(
            detached(device->copy_out(forward(trainer, part, number).output)));
    });
  }
  msg::FirstStep found{.loss = 0};
  std::vector<Gradients> gradients(count);
  for (std::size_t part = parts; part-- > 0; inputs.pop_back()) {
    with_part(part, [&](Trainer& trainer) {
      for (int number = 0; number < count; ++number) {
        Trainer::Held held = forward(trainer, part, number);
        if (part + 1 == parts) {
          *found.loss += held.output.toTensor().item<double>() / count;
          gradients[number] = trainer.loss_gradient(count);
        }
        gradients[number] = trainer.backward(std::move(held), gradients[number]);
      }
      std::ranges::move(digests_of(trainer), std::back_inserter(found.gradients));
    });
  }
  return found;
}

}  // namespace shardprof
