"""The manual's examples run as they are written, and its links lead somewhere.

A page's code blocks run in order, in one folder:

- An `sh` block is run, unless a `<!-- Not run: REASON -->` comment comes before it.
- A `console` block is one `$ command` and what it must print, with `...` for lines left out.
- Any other block that starts with `# NAME.EXT` is saved as that file.

Commands that measure are given a few passes to time, unless they say how many themselves. The
wheel's tests run the README's first commands with nothing added.
"""

import gzip
import json
import os
import re
import shutil
import sys

import pytest
import transformers
from torch import nn
from torch.jit._script import script  # 2.16 has no torch.jit.script

from gguf_models import Shape, quantise, write_model
from support import decoders
from support.product import FIXTURES, PROGRAM, ROOT, read_yaml
from support.profiles import write_yaml
from support.ranks import LOOPBACK

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "configs/models/README.md",
]
BLOCK = re.compile(r"(<!-- Not run: .+ -->\n)?^```(\w*)\n((?s:.*?))^```", re.MULTILINE)
LANGUAGES = {"", "console", "python", "sh", "yaml"}
LINK = re.compile(r"\]\((?!https:)([^)#]*)#?([^)]*)\)")
OUTPUT_FLAG = re.compile(r" (?:-o|--html|--trace) (\S+)")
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

BRIEF = f"""#!/bin/bash
case "$1 $* " in
  *" -i "* | *" --max-time "* | *" --config "* | *" --no-warmup "* | *" --help "*) ;;
  profile*" --trial "*) ;;
  profile*) set -- "$@" -i 3 --warmup-passes 1 ;;
  tune*) set -- "$@" -i 3 ;;
  fleet*) set -- "$@" -i 3 --warmup-passes 1 ;;
  verify*" --train "*) set -- "$@" --steps 3 ;;
  verify*" --microbatches "*) ;;
  verify*) set -- "$@" --microbatches 3 ;;
esac
exec {PROGRAM} "$@"
"""


def examples_of(page):
    """The page as a shell script, and the text that it must print into each of some files."""
    steps, shown = [], {}
    for not_run, language, text in BLOCK.findall(page.read_text()):
        if not_run:
            continue
        if language == "sh":
            steps.append(text)
        elif language == "console":
            command, _, output = text.removeprefix("$ ").partition("\n")
            file = f"printed-{len(shown)}.txt"
            steps.append(f"{command} > {file}\n")
            shown[file] = output
        elif name := re.match(r"# (\S+\.\w+)\n", text):
            steps.append(f"cat > {name[1]} <<'END'\n{text}END\n")
    return "".join(steps), shown


def shortened_like(shown, printed):
    """`shown` if it is `printed` with `...` in place of some lines, and otherwise `printed`."""
    parts = re.split(r"^\.\.\.\n", shown, flags=re.MULTILINE)
    return shown if re.fullmatch(r"(?:.*\n)+".join(map(re.escape, parts)), printed) else printed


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
    decoders.save(
        folder / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", max_position_embeddings=8192
    )
    for name, text in (("mpirun", MPIRUN), ("shardprof", BRIEF)):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def give_files(page, shardprof):
    """Those that the page takes its reader to have."""
    folder = shardprof.folder
    copies = {"planning": ["desk", "board"], "explaining": ["before", "after"]}
    for name in copies.get(page, []):
        shutil.copy(EXAMPLE, folder / f"{name}.yml")
    if page == "profiling":
        whole = read_yaml(EXAMPLE)
        for name, rows in (
            ("first", whole["profile_data"][:24]),
            ("second", whole["profile_data"][24:]),
        ):
            write_yaml(folder / f"{name}-half.yml", {**whole, "profile_data": rows})
    if page in {"README", "llama-cpp", "tune"}:
        whole = write_model(folder / "model.gguf", Shape(blocks=1, inner=256, vocabulary=512))
        for kind in ("Q4_K_M", "Q8_0"):
            quantise(whole, kind)
    if page == "models":
        script(Own()).save(folder / "own.pt")
        (folder / "mypackage").mkdir()
        (folder / "mypackage/models.py").write_text("from torch.nn import PReLU as build")
    if page == "explaining":
        shutil.copy(FIXTURES / "results-v1-explained.yml", folder / "results.yml")
        (folder / "plan.json").write_text(
            json.dumps(shardprof.json("plan", "results.yml", "--stages", 2))
        )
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
    "page", [page for page in PAGES if examples_of(page)[0]], ids=lambda page: page.stem
)
def test_the_examples_run(page, shared, shardprof):
    commands, shown = examples_of(page)
    if re.search("shardprof.verify", commands) and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    models = [shared / "google", shared / "openai-community", shared / "HuggingFaceTB"]
    for target in (*models, ROOT / "configs", ROOT / "results"):
        (shardprof.folder / target.name).symlink_to(target)
    give_files(page.stem, shardprof)
    shardprof.env.update(
        LOOPBACK,
        HF_HUB_OFFLINE="1",
        PATH=f"{shared}:{PROGRAM.parent}:{os.environ['PATH']}",
        PYTHONPATH=str(ROOT / "python"),
        XDG_CACHE_HOME=str(shared / "cache"),
    )
    bash = ["bash", "-o", "pipefail", "-exc", commands]
    assert shardprof.finish(shardprof.start_command(bash)).stdout, "the examples print nothing"
    for file, text in shown.items():
        assert shortened_like(text, (shardprof.folder / file).read_text()) == text
    for name in OUTPUT_FLAG.findall(commands):
        path = shardprof.folder / name
        by_batch_size = shardprof.folder.glob(f"{path.stem}-b[0-9]*{path.suffix}")
        assert path.exists() or any(by_batch_size), f"{name} was not written"


@pytest.mark.parametrize(
    ("shown", "matches"),
    [
        ("a\nb\nc\n", True),
        ("a\n...\n", True),
        ("a\nb\n", False),
        ("a\n...\nb\nc\n", False),
        ("a\n...\nd\n", False),
    ],
)
def test_shown_output_may_only_leave_out_marked_lines(shown, matches):
    assert (shortened_like(shown, "a\nb\nc\n") == shown) == matches


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_example_escapes_being_run(page):
    """As one would that is indented, marked as another shell's, or Python that no command names."""
    text = page.read_text()
    assert "```" not in BLOCK.sub("", text)
    for not_run, language, code in BLOCK.findall(text):
        assert language in LANGUAGES
        if language == "python" and not not_run:
            name = re.match(r"# (\S+\.py)\n", code)
            assert name, code
            assert examples_of(page)[0].count(name[1]) > 1, f"nothing runs {name[1]}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    for path, anchor in LINK.findall(page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
