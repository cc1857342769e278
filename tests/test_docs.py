"""The manual's examples run as they are written, and its links lead somewhere."""

import gzip
import json
import os
import re
import shutil
import sys

import pytest
import torch
import transformers
from torch import nn

from support.product import FIXTURES, PROGRAM, ROOT, read_yaml
from support.profiles import write_yaml
from support.ranks import LOOPBACK

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "configs/models/README.md"]
BLOCK = re.compile(r"(<!-- Not run: .+ -->\n)?^```(\w*)\n((?s:.*?))^```", re.MULTILINE)
EXAMPLE = ROOT / "results/vit-base-cpu.yml"

# The hosts that -H names become ranks on this machine, which may have too few cores for them.
MPIRUN = f"""#!{sys.executable}
import os, sys
command = []
for part in " ".join(sys.argv[1:]).split(" : "):
    _, hosts, *words = part.split()
    words += ["--oversubscribe"] * ("verify" in words)
    for host in hosts.split(","):
        command += ["-n", "1", *words, "--host", host, ":"]
os.execv("{shutil.which("mpirun")}", ["mpirun", *command[:-1]])
"""


def script_of(page):
    """Its `sh` blocks, and those of other languages that start with their file's name."""
    steps = []
    for not_run, language, text in BLOCK.findall(page.read_text()):
        if language == "sh" and not not_run:
            steps.append(text)
        elif name := re.match(r"# (\S+\.\w+)\n", text):
            steps.append(f"cat > {name[1]} <<'END'\n{text}END\n")
    return "".join(steps)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 8, stride=8)
        self.encoder = nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(6)))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.encoder(self.stem(x)).mean((2, 3)))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Tiny models in folders that are named like the hub's, which they then stand in for."""
    folder = tmp_path_factory.mktemp("manual")
    vit = transformers.ViTConfig(hidden_size=8, num_attention_heads=1, intermediate_size=8)
    transformers.ViTForImageClassification(vit).save_pretrained(
        folder / "google/vit-base-patch16-224"
    )
    gpt2 = transformers.GPT2Config(
        n_embd=8, n_head=1, n_layer=2, vocab_size=64, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(gpt2).save_pretrained(folder / "openai-community/gpt2")
    (folder / "mpirun").write_text(MPIRUN)
    (folder / "mpirun").chmod(0o755)
    return folder


def give_files(page, shardprof):
    """Those that the page takes its reader to have."""
    folder = shardprof.folder
    copies = {"planning": ["results", "desk", "board"], "comparing": ["before", "after"]}
    for name in copies.get(page, []):
        shutil.copy(EXAMPLE, folder / f"{name}.yml")
    if page == "resuming":
        whole = read_yaml(EXAMPLE)
        for name, rows in (
            ("first", whole["profile_data"][:24]),
            ("second", whole["profile_data"][24:]),
        ):
            write_yaml(folder / f"{name}-half.yml", {**whole, "profile_data": rows})
    if page == "explaining":
        shutil.copy(FIXTURES / "results-v1-explained.yml", folder / "results.yml")
        (folder / "plan.json").write_text(
            json.dumps(shardprof.json("plan", "results.yml", "--stages", 2))
        )
    if page == "splitting":
        torch.jit.script(Own()).save(folder / "model.pt")
    if page == "exporting":
        (folder / "mypackage").mkdir()
        (folder / "mypackage/models.py").write_text("from torch.nn import PReLU as build")
    if page == "traces":
        event = {
            "ph": "X",
            "cat": "cpu_op",
            "name": "aten::mm",
            "ts": 0,
            "dur": 5,
            "pid": 1,
            "tid": 1,
        }
        (folder / "theirs.pt.trace.json.gz").write_bytes(
            gzip.compress(json.dumps([event]).encode())
        )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if script_of(page)], ids=lambda page: page.stem
)
def test_the_examples_run(page, shared, shardprof):
    script = script_of(page)
    if re.search("shardprof.verify", script) and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    for target in (shared / "google", shared / "openai-community", ROOT / "configs"):
        (shardprof.folder / target.name).symlink_to(target)
    give_files(page.stem, shardprof)
    shardprof.env.update(
        LOOPBACK,
        HF_HUB_OFFLINE="1",
        PATH=f"{shared}:{PROGRAM.parent}:{os.environ['PATH']}",
        PYTHONPATH=str(ROOT / "python"),
        XDG_CACHE_HOME=str(shared / "cache"),
    )
    finished = shardprof.finish(shardprof.start_command(["bash", "-exc", script]))
    assert "shardprof " in finished.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
