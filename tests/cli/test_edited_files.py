"""Files that people edit: a slip is an error at its line, and an ordinary spelling is no slip."""

import json
import os
import random
import re
import shutil

import pytest
import yaml
from torch import nn

from support.product import FIXTURES, error_line, warning
from support.profiles import write_profile

RELEASED = FIXTURES / "released/v1"
CLUSTER = """types:
  big:
    results: fleet/results-board.yml
    memory: 2GB
    bandwidth: 1Gbps
    latency: 1ms
    runtime_memory: 100MB
    hosts: 2
  small:
    results: fleet/results-board.yml
    hosts: [a, b]
"""
CONFIG = """model_file: layers
batch_size: 3
iterations: 1
warmup: false
threads: 1
mode: individual
layer_end: 1
memory_budget: 1GB
"""
MANIFEST = (RELEASED / "layers/manifest.yml").read_text()
FLEET = "-M fleet/models.yml -T fleet/device_types.yml -D fleet/devices.yml"
KEY_AND_VALUE = re.compile(r"^(\s*(?:- )?)([a-z]\w*):(.*)$")
# Keys that are names which the user has chosen, so that any spelling is a change and no slip.
NAMES = {"big", "small", "board", "unit", "matmul", "elementwise", "other", "copies"}


def slipped(key, draw):
    at = draw.randrange(len(key) - 1)
    swapped = key[:at] + key[at + 1] + key[at] + key[at + 2 :]
    slips = {key[:-1], key + "s", key.capitalize(), key[:at] + key[at] + key[at:], swapped}
    return draw.choice(sorted(slips - {key}))


def mutations(text, count):
    """Each is a line's number, and the text with one slip in that line."""
    draw = random.Random(text)
    lines = text.splitlines()
    found = []
    for index, line in enumerate(lines):
        if not (parts := KEY_AND_VALUE.match(line)) or parts[2] in NAMES:
            continue
        indent, key, value = parts.groups()
        if (key, value) == ("layers", "") and "format_version" not in text:
            continue  # In PipeEdge's files, that is the model's name.
        changes = [f"{indent}{slipped(key, draw)}:{value}"]
        # Text and lists may be empty or anything else, which is then what was meant.
        if key != "name" and re.fullmatch(r" (-?\d[\d.e-]*\w*|true|false|torch\.\w+)", value):
            changes += [f"{indent}{key}:{bad}" for bad in ("", " -1", " lots", " {a: 2}")]
        found += [(index + 1, [*lines[:index], new, *lines[index + 1 :]]) for new in changes]
    chosen = draw.sample(found, min(count, len(found)))
    return [(number, "\n".join(new) + "\n") for number, new in chosen]


def outcome(shardprof, command):
    """The status, the output without what is measured, and the messages."""
    (shardprof.folder / "out.yml").unlink(missing_ok=True)
    process = shardprof.start(*command.split())
    printed, errors = process.communicate()
    if command.startswith("profile") and process.returncode == 0:
        results = yaml.safe_load((shardprof.folder / "out.yml").read_text())
        rows = [(row["name"], row["bytes_in"], row["shape_out"]) for row in results["profile_data"]]
        printed = (results["batch_size"], results["dtype"], results["settings"]["threads"], rows)
    return process.returncode, printed, errors


@pytest.mark.parametrize(
    ("name", "source", "command"),
    [
        ("r.yml", FIXTURES / "results-v1.yml", "show r.yml --format json"),
        ("r.yml", FIXTURES / "results-v1-explained.yml", "show r.yml --format json"),
        ("r.yml", FIXTURES / "results-v2.yml", "plan r.yml --stages 2 --users 3 --format json"),
        ("c.yml", CLUSTER, "plan --cluster c.yml --format json"),
        ("c.yml", CONFIG, "profile --config c.yml -o out.yml"),
        ("layers/manifest.yml", MANIFEST, "profile --config config.yml -o out.yml"),
        ("fleet/hosts.yml", RELEASED / "fleet/hosts.yml", "fleet --config config.yml -o fleet"),
        ("fleet/models.yml", RELEASED / "fleet/models.yml", f"plan {FLEET}"),
        ("fleet/device_types.yml", RELEASED / "fleet/device_types.yml", f"plan {FLEET}"),
    ],
    ids=[
        "results",
        "explained",
        "generation",
        "cluster",
        "config",
        "manifest",
        "hosts",
        "models",
        "types",
    ],
)
def test_one_slip_changes_nothing_or_is_an_error_at_its_line(shardprof, name, source, command):
    shutil.copytree(RELEASED, shardprof.folder, dirs_exist_ok=True)
    (shardprof.folder / "config.yml").write_text(CONFIG)
    text = source if isinstance(source, str) else source.read_text()
    if command.startswith("plan -M"):
        results = yaml.safe_load((RELEASED / "fleet/results-board.yml").read_text())
        command += f" -m {results['model_name']} -b {results['batch_size']}"
    if command.startswith("fleet"):
        # Every run measures the links again, and writes the rest anew.
        text = text[: text.index("links:")] + "# End of shardprof file.\n"
        (shardprof.folder / "config.yml").write_text("model_file: layers\n")
    (shardprof.folder / name).write_text(text)
    expected = None if command.startswith("fleet") else outcome(shardprof, command)[:2]
    assert expected is None or expected[0] == 0

    cases = mutations(
        text, 150 if command.startswith(("show", "plan")) else 6 if expected is None else 25
    )
    assert len(cases) > 5
    for number, mutated in cases:
        (shardprof.folder / name).write_text(mutated)
        status, printed, errors = outcome(shardprof, command)
        if (status, printed) != expected:
            assert status in {1, 2}, mutated.splitlines()[number - 1]
            assert re.search(rf"{name}.*line {number}: ", errors), mutated.splitlines()[number - 1]


def cluster_plan(shardprof, text):
    write_profile(shardprof.folder / "r.yml", [1, 1, 1])
    (shardprof.folder / "c.yml").write_text(text)
    return ["plan", "--cluster", "c.yml"]


@pytest.mark.parametrize(
    "text",
    [
        "defaults: &d {results: r.yml}\ntypes:\n  box: {<<: *d, hosts: [a, b, c]}",
        "lists: {all: &all [a, b, c]}\ntypes:\n  box: {results: r.yml, hosts: *all}",
        "x-owner: me\ntypes:\n  box:\n    results: r.yml\n    hosts: a, b, c\n    x-rack: 4",
    ],
)
def test_anchors_own_keys_and_a_line_of_names_are_read(shardprof, text):
    stages = shardprof.json(*cluster_plan(shardprof, text))["stages"]
    assert [stage["host"] for stage in stages] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("hosts:\n      - a, b, c", "line 5: 'a, b, c' may be one host or several"),
        ("hosts: 2,5", "line 4: hosts must be a list of names"),
        ("hosts: 2\n    ram: &ram 2GB", "line 5: unknown key 'ram'"),
        ("hosts: 2\n    runtime_memory:", "line 5: runtime_memory is blank"),
    ],
)
def test_what_could_be_misread_in_a_cluster_is_refused(shardprof, entry, cause):
    command = cluster_plan(shardprof, f"types:\n  box:\n    results: r.yml\n    {entry}\n")
    assert cause in shardprof.error(*command)


def test_a_config_may_have_anchors_units_and_spaces_after_commas(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    config = (
        "one: &one 1\niterations: *one\nmode: individual, range\nranges: 1-1, 2-2\ntimeout: 2 min"
    )
    (shardprof.folder / "c.yml").write_text(config)
    shardprof.profile("--config", "c.yml", "-s", 4)
    assert (list(shardprof.rows()), list(shardprof.ranges())) == ([1, 2], [(1, 1), (1, 2), (2, 2)])


def test_a_shape_that_contradicts_the_layer_before_is_refused(shardprof):
    shutil.copytree(RELEASED / "layers", shardprof.folder / "layers")
    before, _, after = MANIFEST.partition("layer: 2")
    edited = before + "layer: 2" + after.replace("[batch, ", "[", 1)
    (shardprof.folder / "layers/manifest.yml").write_text(edited)
    assert "that the layer before gives on line" in error_line(shardprof.profile(status=1))


def test_a_key_that_is_like_no_other_is_kept_with_a_warning(shardprof):
    write_profile(shardprof.folder / "r.yml", [1, 1], **{"ticket": 7, "x-owner": "me"})
    for command in (["show"], ["plan", "--stages", 2], ["compare", "r.yml"]):
        finished = shardprof.run(*command, "r.yml")
        assert re.fullmatch(
            r"warning: r.yml: line \d+: unknown key 'ticket'.*", warning(finished, "key")
        )
    assert shardprof.json("show", "r.yml")["ticket"] == 7


def test_text_that_looks_like_a_number_stays_text(shardprof):
    write_profile(shardprof.results_path, [1])
    with shardprof.results_path.open("a") as file:
        file.write(
            "system: {libtorch: 2.10}\nsettings: {cpus: 0, labels: {a: 1.10, b: 007, c: no}}"
        )
    shardprof.run("merge", "results.yml", "-o", "again.yml")
    again = yaml.safe_load((shardprof.folder / "again.yml").read_text())
    for results in (shardprof.json("show", "results.yml"), again):
        assert results["system"] == {"libtorch": "2.10"}
        assert results["settings"] == {"cpus": "0", "labels": {"a": "1.10", "b": "007", "c": "no"}}


def test_every_escape_means_what_it_does_to_pyyaml(shardprof):
    write_profile(shardprof.results_path, [1])
    name = r'"\0\a\b\t\n\v\f\r\e\ \"\/\\\N\_\L\P\x85\xA0\xe9\u00e9é\_à\N\U0001F600"'
    text = shardprof.results_path.read_text().replace("toy", name)
    shardprof.results_path.write_text(text)
    printed = shardprof.run("show", "results.yml", "--format", "json").stdout
    assert json.loads(printed)["model_name"] == yaml.safe_load(name)


def test_text_in_another_encoding_is_named_as_the_cause(shardprof):
    write_profile(shardprof.results_path, [1])
    text = shardprof.results_path.read_text().replace("toy", "café")
    shardprof.results_path.write_text(text, encoding="latin-1")
    assert "line 2: 'caf\ufffd' is not UTF-8" in shardprof.error("show", "results.yml")


@pytest.mark.parametrize("name", ["run#2", os.fsdecode(b"caf\xe9")], ids=["hash", "latin-1"])
def test_every_step_works_in_a_folder_of_any_name(shardprof, name):
    folder = shardprof.folder / name
    folder.mkdir()
    (shardprof.folder / "run").mkdir()
    shardprof.env["XDG_CACHE_HOME"] = str(folder / "cache")
    code = "from torch import nn\nclass Net(nn.Sequential):\n  def __init__(self):\n"
    code += "    super().__init__(nn.Linear(4, {0}), nn.Linear({0}, 4))\n"
    code += "  def forward(self, x):\n    return self[1](self[0](x)) + 1\n"
    (folder / "mine.py").write_text(code.format(3))
    source = f"{name}/mine.py:Net"
    shardprof.run("export", source, "-s", 4, "-o", folder / "m.pt")
    shardprof.run("split", folder / "m.pt", "-o", folder / "layers")
    for last in (1, 2):
        shardprof.profile("-M", folder / "layers", "-m", name, "-L", last, "-i", 1)
    verdict = shardprof.json("verify", "results.yml", "--stages", 1, "--microbatches", 2)
    assert verdict["outputs_match"]

    for width in (3, 50):  # It is no folder named `run`, whose export could be kept.
        (folder / "mine.py").write_text(code.format(width))
        shardprof.run("profile", "-m", source, "-s", 4, "-i", 1, "-o", f"{width}.yml")
        assert shardprof.json("show", f"{width}.yml")["profile_data"][0]["shape_out"] == [[width]]


def test_an_anchor_that_nothing_uses_hides_no_key(shardprof):
    command = cluster_plan(shardprof, "ram: &m 300MB\ntypes: {box: {results: r.yml, hosts: 2}}")
    assert "line 1: unknown key 'ram'" in shardprof.error(*command)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        *(
            ({"settings": {"device": name}}, "such as cpu or cuda:0")
            for name in ("gpu", "cdua", "")
        ),
        ({"system": {"memory": 2000}}, "did you mean memory_bytes?"),
    ],
)
def test_a_slip_that_would_change_a_hosts_memory_is_refused(shardprof, keys, cause):
    write_profile(shardprof.folder / "r.yml", [1, 1], **keys)
    assert cause in shardprof.error("plan", "r.yml", "--stages", 1)
