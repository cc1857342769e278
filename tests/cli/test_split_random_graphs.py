"""For seeded random graphs with branches and skips, the chained layers equal the whole model."""

import importlib
import random

import pytest
import torch

from support.product import read_yaml, run_chain

WIDTH = 6
HEADER = f"""
import torch
from torch import nn

class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm({WIDTH})
        self.up, self.down = nn.Linear({WIDTH}, 9), nn.Linear(9, {WIDTH})

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())

class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear({WIDTH}, {WIDTH}), nn.Linear({WIDTH}, {WIDTH})

    def forward(self, x, y):
        return self.left(x) * y.sigmoid(), self.right(y)
"""
MODULES = [
    f"nn.Linear({WIDTH}, {WIDTH})",
    "nn.Tanh()",
    "Residual()",
    "nn.Sequential(Residual(), Residual())",
]
# `m` and `n` are modules, and `a`, `b` and `c` any earlier values, which makes the skips.
STATEMENTS = [
    "{out} = self.{m}({a})",
    "{out} = self.{m}({a}) + {b}",
    "{out} = self.{m}({a}) - self.{n}({a}).tanh()",
    "left, {out} = self.fork({a}, {b})\n{out} = {out} + left",
    "{out} = torch.cat([{a}, self.{m}({b})], 1)[:, 3:9]",
    "{out} = self.{m}({a}).reshape({b}.size(0), 2, -1).flip(1).flatten(1)",
    "{out} = self.{m}({a}).masked_fill({b} > 0, 0.5)",
    "{out} = self.{m}({a}) * 1.0\n{out}[:, :2].add_({b}[:, 2:4])",
    "{out} = {a} @ self.tied.weight + self.tied({b})",
    "{out} = {a}\nfor _ in range(self.repeats):\n    {out} = self.{m}({out})",
]
# A trace would record only the path that its example takes.
SCRIPT_STATEMENTS = [
    "if bool({c}.sum() > 0):\n    {out} = self.{m}({a})\nelse:\n    {out} = {b} * 2",
    "{out} = {a}\nfor _ in range({b}.size(0)):\n    {out} = self.{m}({out}).tanh()",
    "kept.append({a})\n{out} = self.{m}({b}) + kept[len(kept) // 2]",
]


def random_source(chance, statements):
    names = [f"m{i}" for i in range(chance.randint(3, 6))]
    setup = [f"self.{name} = {chance.choice(MODULES)}" for name in names]
    setup.append(f"self.fork, self.tied, self.repeats = Fork(), {MODULES[0]}, 2")
    values, body = ["x", "y"], ["kept = [x]"]
    for i in range(chance.randint(6, 12)):
        a = values[-1] if chance.random() < 0.8 else chance.choice(values)
        b, c = chance.choices(values, k=2)
        m, n = chance.choices(names, k=2)
        values.append(f"v{i}")
        body += chance.choice(statements).format(out=f"v{i}", a=a, b=b, c=c, m=m, n=n).split("\n")
    body.append(f"return {values[-1]}, {chance.choice(values)}")
    line = "\n        "
    return (
        f"{HEADER}\nclass Net(nn.Module):\n    def __init__(self):{line}super().__init__()"
        f"{line}{line.join(setup)}\n\n    def forward(self, x, y):{line}{line.join(body)}\n"
    )


@pytest.mark.parametrize("form", ["traced", "scripted", "frozen"])
@pytest.mark.parametrize("seed", range(8))
def test_the_chained_layers_equal_the_whole(shardprof, monkeypatch, seed, form):
    chance = random.Random(f"{form} {seed}")
    torch.manual_seed(seed)
    # Scripting reads a class's source, so the class needs a file and a module.
    path = shardprof.folder / f"graph_{form}_{seed}.py"
    path.write_text(random_source(chance, STATEMENTS + SCRIPT_STATEMENTS * (form != "traced")))
    monkeypatch.syspath_prepend(shardprof.folder)
    model = importlib.import_module(path.stem).Net().eval()

    example = (torch.randn(2, WIDTH), torch.randn(2, WIDTH))
    saved = torch.jit.trace(model, example) if form == "traced" else torch.jit.script(model)
    (torch.jit.freeze(saved) if form == "frozen" else saved).save(shardprof.folder / "model.pt")
    shapes = ["-s", WIDTH, "-s", WIDTH] * chance.randint(0, 1)
    granularity = chance.choice(["block", "sublayer"])
    shardprof.run("split", "model.pt", "-o", "layers", "--granularity", granularity, *shapes)

    folder = shardprof.folder / "layers"
    manifest = read_yaml(folder / "manifest.yml")
    assert len(manifest["layers"]) > 1
    assert not manifest.get("fixed_batch_size")
    for batch_size in (1, 5):
        inputs = (torch.randn(batch_size, WIDTH), torch.randn(batch_size, WIDTH))
        with torch.no_grad():
            torch.testing.assert_close(run_chain(folder, *inputs), model(*inputs))
