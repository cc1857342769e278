"""The HTML report, as headless Chromium shows it."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from torch import nn

from support.product import HANG_S, PROGRAM, ROOT
from support.profiles import row, write_profile

HOSTILE = (
    '</title></svg><script>document.title="x"</script><img src="//example.invalid/a" onerror=\'&lt;'
)
FIRST_COLOUR = {"light": (0x34, 0x72, 0xC9), "dark": (0x5C, 0x9A, 0xF0)}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


@pytest.fixture
def browse(shardprof):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")

    def run(*flags):
        quiet = [
            "--no-sandbox",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        own = f"--user-data-dir={shardprof.folder / 'browser'}"
        command = [
            browser,
            "--headless",
            *quiet,
            own,
            *flags,
            (shardprof.folder / "report.html").as_uri(),
        ]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=HANG_S, check=True
        ).stdout

    return run


def test_a_full_profile_has_every_chart_and_loads_nothing(shardprof, browse):
    shardprof.save_layers(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    shardprof.profile("-s", 8, "--mode", "individual,cumulative", "--ops", 3, "--timeline")
    shardprof.run("show", "results.yml", "--html", "report.html", "--stages", 2)
    page = Page(browse("--dump-dom"))
    assert [chart["aria-label"] for chart in page.all("svg") if "aria-label" in chart] == [
        *("Time per layer", "Memory per layer", "Bytes at each cut"),
        *("Summed against measured time", "Busy CPUs", "Memory"),
    ]
    assert {"Plan", "stage 2", "Hot operators", "matrix products", "libtorch"} <= set(page.texts)
    assert not [one for _, one in page.elements if {"src", "href"} & set(one)]


def test_names_stay_text(shardprof, browse):
    operators = [{"name": HOSTILE, "module": HOSTILE, "self_time": 1.0}]
    rows = [row(1, name=HOSTILE, ops=operators, op_classes={HOSTILE: 1.0})]
    write_profile(shardprof.results_path, rows, model_name=HOSTILE, system={HOSTILE: HOSTILE})
    plan = shardprof.json("plan", "results.yml", "--stages", 1)
    plan["stages"][0]["host"] = HOSTILE
    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    shardprof.run("show", "results.yml", "--html", "report.html", "--plan", "plan.json")
    page = Page(browse("--dump-dom"))
    assert page.all("script") == page.all("img") == []
    assert page.texts.count(HOSTILE) >= 7


@pytest.mark.parametrize(("layers", "scheme"), [(12, "light"), (1000, "dark")])
def test_one_slow_layer_stands_out_in_the_picture(shardprof, browse, layers, scheme):
    slow = layers * 3 // 4
    write_profile(shardprof.results_path, [4 if i == slow else 1 for i in range(1, layers + 1)])
    shardprof.run("show", "results.yml", "--html", "report.html")
    picture = shardprof.folder / "report.png"
    preference = f"--blink-settings=preferredColorScheme={int(scheme == 'light')}"
    browse(f"--screenshot={picture}", "--window-size=1120,900", "--hide-scrollbars", preference)

    pixels = np.asarray(Image.open(picture).convert("RGB")).astype(int)
    assert (pixels[5, 5].mean() > 200) == (scheme == "light")
    is_bar = np.abs(pixels - FIRST_COLOUR[scheme]).sum(-1) < 150
    heights = is_bar[: np.flatnonzero(is_bar.sum(1) > 500)[0]].sum(0)  # above the other layers
    assert heights.max() > 100
    assert 0.68 < heights.argmax() / pixels.shape[1] < 0.78


def test_a_plan_for_another_model_is_refused(shardprof):
    write_profile(shardprof.results_path, [1, 1, 1])
    (shardprof.folder / "plan.json").write_text(
        json.dumps(shardprof.json("plan", "results.yml", "--stages", 2))
    )
    write_profile(shardprof.results_path, [1, 1])
    flags = ["show", "results.yml", "--html"]
    assert "2 layers" in shardprof.error(*flags, "report.html", "--plan", "plan.json")
    assert not (shardprof.folder / "report.html").exists()
    assert "would overwrite" in shardprof.error(*flags, "results.yml", status=2)


def test_the_page_has_what_the_terminal_says_of_the_profile_and_the_plan(shardprof):
    noisy = row(3, timing={"samples": [1.0, 3.0, 5.0]})
    keys = {"settings": {"iterations": 3}, "warnings": ["the machine was <busy>"]}
    write_profile(shardprof.results_path, [noisy, 1, 1, 1], **keys)
    plan = ["plan", "results.yml", "--stages", 2]
    lines = dict(line.split(maxsplit=1) for line in shardprof.run(*plan).stdout.splitlines()[-3:])
    (shardprof.folder / "plan.json").write_text(shardprof.run(*plan, "--format", "json").stdout)
    for flags in (["--stages", 2], ["--plan", "plan.json"]):
        shardprof.run("show", "results.yml", "--html", "page.html", *flags)
        page = (shardprof.folder / "page.html").read_text()
        for title in ("Throughput", "Latency", "Gain"):
            assert f"{title}: {lines[title]}" in page
        assert "the machine was &lt;busy&gt;" in page
        assert (
            "1 noisy row, at worst layer 1 +/-67%; on a quieter machine or with a larger -i" in page
        )


def test_a_plans_report_opens_with_the_answer_and_its_command_gives_that_plan(shardprof):
    name = "my 'r' $x.yml"
    write_profile(shardprof.folder / name, [3, 1, 1, 1])
    flags = [name, "--stages", 2, "--memory", "1GB"]
    assert "Throughput" in shardprof.run("plan", *flags, "--html", "page.html").stdout
    texts = Page((shardprof.folder / "page.html").read_text()).texts
    order = ["+33%", "Use it", "What each device holds", "What limits it", "Plan", "The profile"]
    assert [text for text in texts if text in order] == order
    assert {"layer 1", "layers 2-4"} <= set(texts)
    assert "Parts" not in texts

    command = next(text for text in texts if text.startswith("shardprof plan"))
    shardprof.env["PATH"] = f"{PROGRAM.parent}:{os.environ['PATH']}"
    shardprof.finish(shardprof.start_command(["bash", "-ec", command.splitlines()[0]]))
    assert json.loads((shardprof.folder / "plan.json").read_text()) == shardprof.json(
        "plan", *flags
    )

    printed = shardprof.run("plan", *flags, "--format", "pt", "--html", "page.html").stdout
    assert printed.strip() in Page((shardprof.folder / "page.html").read_text()).texts
    assert "would overwrite" in shardprof.error("plan", *flags, "--html", name, status=2)


def test_one_file_with_no_hosts_is_one_machine_whose_run_is_reported(shardprof):
    shardprof.save_layers(nn.Linear(8, 8), nn.Linear(8, 8))
    shardprof.profile("-s", 8, "--threads", 1)
    assert len(shardprof.json("plan", "results.yml")["stages"]) == 1
    printed = shardprof.run("verify", "results.yml", "--microbatches", 3, "--html", "page.html")
    assert printed.stdout.strip() in Page((shardprof.folder / "page.html").read_text()).texts


def test_each_dot_has_the_colour_of_its_line(shardprof):
    shardprof.run("show", ROOT / "results/smollm2-cpu.yml", "--html", "page.html")
    page = Page((shardprof.folder / "page.html").read_text())
    assert {dot["class"] for dot in page.all("circle")} == {"first", "second", "third", "fourth"}


@pytest.mark.parametrize(
    ("name", "flags", "text"),
    [
        ("smollm2", "--stages 2 --devices-per-host 2 --users 16", "This is one of 4 replicas."),
        ("smollm2", "--users 4", "over all 4 users, who each wait"),
        ("vit-base", "--stages 4 --max-latency 1.9s --bandwidth 100Mbps", "Within the limits"),
    ],
)
def test_the_answer_says_what_its_figures_are_of(shardprof, name, flags, text):
    results = ROOT / f"results/{name}-cpu.yml"
    shardprof.run("plan", results, *flags.split(), "--memory", "8GB", "--html", "page.html")
    assert text in (shardprof.folder / "page.html").read_text()
