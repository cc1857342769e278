"""A trace for training has the model's own backward pass, or is refused."""

import pytest
import torch

SOURCE = """
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * x.sigmoid()

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=2):
        return x * factor

    @staticmethod
    def setup_context(context, inputs, output):
        pass

swish = Swish.apply

class Net(nn.Module):
    def __init__(self, middle=lambda net, x: net.body(x)):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.scale, self.middle = Scaled.apply, middle

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))

def changed(net, change):
    change(net)
    return net

def hooking(register):
    def middle(net, x):
        if x.requires_grad:
            register(x)
        return x
    return Net(middle)

def offload(net, x):
    with torch.autograd.graph.save_on_cpu():
        return net.body(x)

def stop(net, x):
    with torch.no_grad():
        size = net.body(x).abs().amax(-1, keepdim=True) + x.to(x.dtype).exp()
    return x / size

def direct(): return Net(lambda _, x: Swish.apply(x))
def named(): return Net(lambda _, x: swish(x))
def attribute(): return Net(lambda net, x: net.scale(x))
def single(): return Net(lambda _, x: swish(x.view(1, 4)))
def reentrant(): return Net(lambda net, x: checkpoint(net.body, x, use_reentrant=True))
def modern(): return Net(lambda net, x: checkpoint(net.body, x, use_reentrant=False))
def sequential(): return Net(lambda net, x: checkpoint_sequential(net.body, 2, x, False))
def wrapped(): return changed(Net(), lambda n: setattr(n, "body", checkpoint_wrapper(n.body)))
def offloaded(): return Net(offload)
def tensor_hook(): return hooking(lambda x: x.register_hook(torch.neg))
def node_hook(): return hooking(lambda x: x.grad_fn.register_prehook(print))
def module_hook(): return changed(Net(), lambda n: n.body.register_full_backward_hook(print))
def weight_hook(): return changed(Net(), lambda n: n.last.bias.register_hook(torch.neg))
def frozen(net): return changed(net, lambda n: [p.requires_grad_(False) for p in (n.first, n.body)])
def frozen_function(): return frozen(named())
def frozen_checkpoint(): return frozen(modern())
def frozen_reentrant(): return frozen(reentrant())
def stopped(): return Net(stop)
"""
CAUSES = {
    "direct": "Swish.backward",
    "named": "Swish.backward",
    "attribute": "Scaled.backward",
    "single": "Swish.backward",
    "reentrant": "a checkpoint of its own",
    "modern": "a checkpoint of its own",
    "sequential": "a checkpoint of its own",
    "wrapped": "a checkpoint of its own",
    "offloaded": "packs its saved tensors with hooks at",
    "tensor_hook": "sets a hook on a gradient at",
    "node_hook": "sets a hook on a gradient at",
    "module_hook": "a backward hook on body",
    "weight_hook": "a hook on the gradient of last.bias",
}


@pytest.fixture
def build(tmp_path):
    """Builds one of those models with the weights that its export has."""
    (tmp_path / "own.py").write_text(SOURCE)
    scope = {}
    exec(SOURCE, scope)

    def seeded(name):
        torch.manual_seed(0)
        return scope[name]()

    return seeded


@pytest.mark.parametrize("name", CAUSES)
def test_what_a_trace_loses_is_refused_only_in_training(export_source, build, name):
    assert CAUSES[name] in export_source(f"own.py:{name}", "--shape=4", "--train").error()
    module, _ = export_source(f"own.py:{name}", "--shape=4").load()
    x = torch.randn(1, 4)
    torch.testing.assert_close(module(x), build(name)(x))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "name", ["frozen_function", "frozen_checkpoint", "frozen_reentrant", "stopped"]
)
def test_gradients_are_the_models_own(export_source, build, name):
    module, _ = export_source(f"own.py:{name}", "--shape=4", "--train").load()
    x = torch.randn(3, 4)

    def gradients(model):
        model(x).square().sum().backward()
        return {key: w.grad for key, w in model.named_parameters() if w.grad is not None}

    torch.testing.assert_close(gradients(module), gradients(build(name)))


def test_checkpointing_that_a_config_turns_on_is_refused(export_source, save_model):
    model = save_model("GPT2LMHeadModel", n_embd=8, n_layer=2, n_head=2, vocab_size=20)
    model.config.gradient_checkpointing = True
    model.config.save_pretrained("saved")
    assert "gradient_checkpointing" in export_source("saved", "--train", "--seq-len=4").error()
