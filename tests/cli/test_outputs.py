"""No command destroys a file that it reads, or one of another kind than it writes."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

from support.product import PROBE_LIBRARY, Product, error_line

CODE = """import torch
def Net():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
def Stored():
    return torch.jit.load("m.pt")
"""
QUICK = "-i 1 --no-warmup"
LAYERS = "layers/layer_001.pt layers/manifest.yml"
# Each command, with OUT for one of its outputs, and the files that it reads.
COMMANDS = {
    "export mine.py:Net --inputs in.npz -o OUT": "mine.py in.npz",
    "export mine.py:Net -s 4 --text words.txt -o OUT": "words.txt",
    "export saved -o OUT": "saved/config.json",
    "export program.pt2 -o OUT": "program.pt2",
    "split m.pt --inputs in.npz --load-library ops.so -o OUT": "m.pt in.npz ops.so",
    **{
        f"profile -M {model} --inputs in.npz --config empty.yml --load-library ops.so {output}": (
            f"{files} in.npz empty.yml ops.so"
        )
        for model, files in (("m.pt", "m.pt"), ("layers", LAYERS))
        for output in ("-o OUT", "-o new.yml --trace OUT")
    },
    "profile -m mine.py:Net -s 4 -o OUT": "mine.py",
    "profile -m mine.py:Net -s 4 -o new.yml --trace OUT": "mine.py",
    "profile -M layers -o r.yml --trace OUT": "r.yml",
    "show r.yml --plan plan.json --html OUT": "r.yml plan.json",
    "plan r.yml --html OUT": "r.yml",
    "verify r.yml --html OUT": "r.yml",
    "convert models -i r.yml -o OUT": "r.yml",
    "convert device-types box -dtm 1 -dtb 1 -i r.yml -o OUT": "r.yml",
    "convert pipedream -i r.yml -o OUT": "r.yml",
    "fleet -M m.pt --config empty.yml -o OUT": "m.pt empty.yml",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    product = Product(folder)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    torch.jit.script(model).save(folder / "m.pt")
    torch.export.save(torch.export.export(model, (torch.ones(2, 4),)), folder / "program.pt2")
    np.savez(folder / "in.npz", np.ones((2, 4), np.float32))
    shutil.copy(PROBE_LIBRARY, folder / "ops.so")
    (folder / "saved").mkdir()
    product.run("split", "m.pt", "-s", 4, "-o", "layers")
    product.run("profile", "-M", "layers", "-o", "r.yml", *QUICK.split())
    texts = {
        "mine.py": CODE,
        "comments.py": "# to do\n",
        "words.txt": "A sentence.\n",
        "empty.yml": "",
        "saved/config.json": "{}",
        "cluster.yml": "types:\n  box: {results: r.yml, hosts: 2}\n",
        "nodes.yml": "node_count: 3\n",
        "plan.json": product.run("plan", "r.yml", "--stages", 2, "--format", "json").stdout,
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def files(shardprof, made):
    """Copies them into the test's folder, and gives a check that none has changed."""
    shutil.copytree(made, shardprof.folder, dirs_exist_ok=True)
    originals = [path.relative_to(made) for path in made.rglob("*") if path.is_file()]

    def changed():
        now = shardprof.folder
        return [str(p) for p in originals if (now / p).read_bytes() != (made / p).read_bytes()]

    return changed


def refused(shardprof, command, output):
    process = shardprof.start(*command.replace("OUT", output).split())
    _, errors = process.communicate()
    assert (process.returncode in {1, 2}, errors.count("error: ")) == (True, 1), (output, errors)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_output_pointed_at_every_input_leaves_it_intact(shardprof, files, command):
    for number, name in enumerate(COMMANDS[command].split()):
        (shardprof.folder / f"soft{number}").symlink_to(name)
        (shardprof.folder / f"hard{number}").hardlink_to(shardprof.folder / name)
        for output in (f"layers/../{name}", f"soft{number}", f"hard{number}"):
            refused(shardprof, command, output)
            assert files() == []


@pytest.mark.parametrize(
    "command",
    [
        "export mine.py:Net -s 4 -o OUT",
        "profile -M layers -o new.yml --trace OUT",
        "profile -M layers -o OUT",
        "show r.yml --html OUT",
        "merge r.yml -o OUT",
        "convert models -i r.yml -o OUT",
        "convert device-types box -dtm 1 -dtb 1 -i r.yml -o OUT",
        "convert pipedream -i r.yml -o OUT",
    ],
)
def test_a_file_of_another_kind_is_left_alone(shardprof, files, command):
    for name in ("comments.py", "in.npz", "plan.json", "cluster.yml", "nodes.yml", "program.pt2"):
        refused(shardprof, command, name)
    assert files() == []


def test_a_file_that_the_models_code_reads_is_not_replaced(shardprof, files):
    assert "which the model reads" in shardprof.error(
        "export", "mine.py:Stored", "-s4", "-o", "m.pt"
    )
    assert files() == []


def test_a_fleet_does_not_replace_its_config(shardprof, files):
    (shardprof.folder / "devices.yml").symlink_to("empty.yml")
    refused(shardprof, "fleet -M layers --config empty.yml -o OUT", ".")
    assert files() == []


def test_an_output_cannot_become_a_layer(shardprof):
    shardprof.save_layers(nn.ReLU())
    for name in ("manifest.yml", "last.pt"):
        assert "part of the model" in error_line(
            shardprof.profile("-o", f"layers/{name}", status=2)
        )


def test_a_split_does_not_replace_layers_that_were_made_by_hand(shardprof, files):
    own = shardprof.save_layers(nn.ReLU(), name="own")
    (own / "manifest.yml").write_text("layers: [{file: layer1.pt}]")
    assert "holds layer1.pt" in shardprof.error("split", "m.pt", "-o", "own")
    assert ((own / "layer1.pt").exists(), files()) == (True, [])


def test_merging_into_one_of_the_parts_keeps_its_rows(shardprof, files):
    shardprof.run("merge", "r.yml", "-o", "r.yml")
    assert files() == []


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    "command",
    [
        "export mine.py:Net -s 4 -o out",
        "split m.pt -o out",
        f"profile -M layers {QUICK} --force -o new.yml --trace out",
        "show r.yml --html out",
        "convert pipedream -i r.yml -o out",
        "convert models -f -i r.yml -o out",
    ],
)
def test_a_command_replaces_its_own_earlier_output(shardprof, command):
    output = shardprof.folder / "out"
    shardprof.run(*command.split())
    written = output / "manifest.yml" if output.is_dir() else output
    (shardprof.folder / "earlier").hardlink_to(written)
    shardprof.run(*command.split())
    assert not written.samefile(shardprof.folder / "earlier")


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    "command", ["merge r.yml -o out", "show r.yml --html out", "split m.pt -o out"]
)
def test_a_limit_on_file_sizes_is_an_error_that_leaves_nothing(shardprof, command):
    before = set(shardprof.folder.iterdir())
    shardprof.wrapper = ["prlimit", "--fsize=1000"]
    assert "File too large" in shardprof.error(*command.split())
    assert set(shardprof.folder.iterdir()) == before


def test_an_export_leaves_nothing_in_the_temporary_folder(shardprof):
    scratch = shardprof.folder / "tmp"
    scratch.mkdir()
    shardprof.env["TMPDIR"] = str(scratch)
    (shardprof.folder / "mine.py").write_text("import tempfile\ntempfile.mkdtemp()\n" + CODE)
    shardprof.run("export", "mine.py:Net", "-s", 4, "-o", "m.pt")
    assert list(scratch.iterdir()) == []
