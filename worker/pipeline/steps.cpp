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

/// The queues do the transfers and the waiting, so a host acts only on the other kinds.
std::vector<Action> actions_of(const msg::Train& train, std::size_t host) {
  std::vector<Action> actions = step_actions(
      train.shape, c10::fmap(train.tied, [](const msg::TiedWeight& one) { return one.hosts; }));
  std::erase_if(actions, [&](const Action& one) {
    return std::cmp_not_equal(one.stage % train.shape.hosts, host);
  });
  actions.shrink_to_fit();
  return actions;
}

}  // namespace

Steps::Steps(Device& device, const msg::Stream& request, Queues& queues, MakeMicrobatch microbatch)
    : train_(request.train.value()),
      host_(request.stage),
      actions_(actions_of(train_, host_)),
      device_(device),
      queues_(queues),
      microbatch_(std::move(microbatch)) {}

void Steps::add_stage(Shard& shard, const std::vector<msg::LayerFile>& files) {
  const std::size_t number = host_ + stages_.size() * train_.shape.hosts;
  const bool is_last = std::cmp_equal(number + 1, train_.shape.stages());
  stages_.push_back({number, is_last,
                     std::make_unique<Trainer>(shard, device_, files, is_last, train_.optimizer)});
}

double Steps::timed(const std::function<void()>& work) {
  tick_();
  const double seconds = seconds_on(device_, work);
  tick_();
  return seconds;
}

double Steps::forward(Stage& stage, int number) {
  const c10::AutoGradMode with_autograd(true);
  const std::size_t own = stage.number;
  QueueReceiver* before = own > 0 ? &queues_.in.at({own - 1, own}) : nullptr;
  const c10::IValue input = before != nullptr ? before->receive() : microbatch_(number);
  const bool recomputes = std::ranges::count(train_.recomputing, own) > 0;
  c10::IValue output;
  const double seconds = timed([&] {
    stage.held.push_back(stage.trainer->forward(device_.copy_in(input), number, recomputes));
    output = device_.copy_out(stage.held.back().output);
  });
  if (before != nullptr) before->release();
  if (stage.is_last) {
    loss_ += output.toTensor().item<double>() / train_.shape.microbatches;
  } else {
    queues_.out.at({own, own + 1}).send(output);
  }
  return seconds;
}

double Steps::backward(Stage& stage) {
  const std::size_t own = stage.number;
  QueueReceiver* after = stage.is_last ? nullptr : &queues_.in.at({own + 1, own});
  const c10::IValue given = after != nullptr
                                ? after->receive()
                                : value_of(stage.trainer->loss_gradient(train_.shape.microbatches));
  c10::IValue found;
  const double seconds = timed([&] {
    found = device_.copy_out(value_of(stage.trainer->backward(
        std::move(stage.held.front()), gradients_in(device_.copy_in(given)))));
    stage.held.pop_front();
  });
  if (own > 0) queues_.out.at({own, own - 1}).send(found);
  if (after != nullptr) after->release();  // only now, as a gradient may have passed straight on
  return seconds;
}

/// Every holder adds them in the same order, so that their weights stay equal.
void Steps::add_up_tied(const msg::TiedWeight& tied) {
  std::vector<at::Tensor> copies;
  for (const Stage& stage : stages_) {
    for (const TrainedWeight& weight : stage.trainer->weights()) {
      if (weight.name == tied.name) copies.push_back(flat_gradient(weight.tensor));
    }
  }
  if (copies.empty())
    throw Error("the results say that " + tied.name + " is trained, but it is not; profile again");
  const at::Tensor& all = copies.front();
  for (const at::Tensor& copy : std::span(copies).subspan(1)) all.add_(copy);
  for (const at::Tensor& piece : all.split(exchange_piece_bytes / all.element_size())) {
    const at::Tensor own = piece.to(at::kCPU, piece.scalar_type(), false, /*copy=*/true);
    for (const std::size_t other : tied.hosts) {
      if (other != host_) queues_.out.at({host_, other}).send(own);
    }
    piece.zero_();
    for (const std::size_t other : tied.hosts) {
      QueueReceiver* from = other == host_ ? nullptr : &queues_.in.at({other, host_});
      const at::Tensor part = from == nullptr ? own : from->receive().toTensor();
      timed([&] { piece.add_(part.to(piece.device())); });
      if (from != nullptr) from->release();
    }
  }
  for (const at::Tensor& copy : std::span(copies).subspan(1)) copy.copy_(all);
}

void Steps::run(StageClocks& clocks, std::vector<msg::Streamed>& replies) {
  tick_ = [&] { clocks.tick(host_); };
  const auto start = std::chrono::steady_clock::now();
  for (const Action& action : actions_) {
    Stage& stage = stages_.at(action.stage / train_.shape.hosts);
    msg::Streamed& reply = replies.at(action.stage / train_.shape.hosts);
    msg::Trained& times = reply.trained;
    if (action.kind == Action::Kind::forward) {
      times.forward_s.push_back(forward(stage, steps_ * train_.shape.microbatches + action.item));
    } else if (action.kind == Action::Kind::backward) {
      reply.pass_s.push_back(times.forward_s.at(reply.pass_s.size()) + backward(stage));
    } else if (action.kind == Action::Kind::exchange) {
      add_up_tied(train_.tied.at(action.item));
    } else if (action.kind == Action::Kind::optimizer) {
      if (steps_ == 0)
        times.first = {stage.is_last ? std::optional(loss_) : std::nullopt,
                       digests_of(*stage.trainer)};
      times.optimizer_s.push_back(timed([&] { stage.trainer->update(); }));
    }
  }
  ++steps_;

  if (std::cmp_less(host_ + 1, train_.shape.hosts)) {
    queues_.in.at({host_ + 1, host_}).receive();
    queues_.in.at({host_ + 1, host_}).release();
  }
  if (host_ > 0) queues_.out.at({host_, host_ - 1}).send(c10::IValue());
  replies.front().trained.step_s.push_back(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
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
