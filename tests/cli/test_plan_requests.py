"""Plans for requests that arrive. A block takes 1 ms for each token, and 1 ms for the pass."""

import json
import re

import pytest

from support.profiles import write_generation_profile

ROWS = [
    ("2023-11-16 18:15:46.5", 1024, 44),
    ("2023-11-16 18:16:06.5", 396, 109),
    ("2023-11-16 18:16:46.5", 91, 16),
]
CLEAN = "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(f"{t},{p},{g}\n" for t, p, g in ROWS)
KEYS = (
    "request_rate",
    "ttft_p50_s",
    "ttft_p99_s",
    "tpot_p50_s",
    "tpot_p99_s",
    "requests_per_s",
    "context",
)


@pytest.fixture(autouse=True)
def _profile(shardprof):
    write_generation_profile(shardprof.folder / "r.yml", 4)


def plan(shardprof, *flags):
    return shardprof.json("plan", "r.yml", "--stages", 1, *flags)


def refusal(shardprof, *flags, status=1):
    return shardprof.error("plan", "r.yml", "--stages", 1, *flags, status=status)


def from_file(shardprof, content):
    (shardprof.folder / "t.csv").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return "--requests", "t.csv"


def test_rare_requests_take_what_one_does_alone_and_more_take_longer(shardprof):
    rare = plan(shardprof, "--request-rate", 0.001)
    assert (rare["ttft_p50_s"], rare["tpot_p50_s"]) == pytest.approx((0.404, 0.008))
    # A request takes 99 ms of each block for its prompt, and 99 passes of 9 ms for eight at once.
    assert rare["requests_per_s"] == pytest.approx(1 / (4 * (0.1 + 0.099 * 9 / 8)), rel=0.01)
    busy = plan(shardprof, "--request-rate", 1)
    assert busy["ttft_p99_s"] > busy["ttft_p50_s"] > rare["ttft_p50_s"]
    assert busy["tpot_p99_s"] > busy["tpot_p50_s"] > rare["tpot_p50_s"]
    assert busy["times_of"] == "pytorch"


@pytest.mark.parametrize("limits", [(), ("--max-ttft", "1s"), ("--max-tpot", "30ms")])
def test_a_rate_that_cannot_be_kept_up_names_one_that_can(shardprof, limits):
    line = refusal(shardprof, "--request-rate", 5, *limits)
    (highest,) = re.findall(
        r"5 requests/s cannot be kept up; the highest rate that can is ([\d.]+) ", line
    )
    found = plan(shardprof, "--request-rate", highest, *limits)
    assert found["ttft_p99_s"] <= (1 if "--max-ttft" in limits else 1e9)
    assert found["tpot_p99_s"] <= (0.03 if "--max-tpot" in limits else 1e9)
    most = plan(shardprof, "--request-rate", "max", *limits)["requests_per_s"]
    assert most == pytest.approx(float(highest), rel=0.01)
    assert "cannot be kept up" in refusal(shardprof, "--request-rate", 1.1 * most, *limits)


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_the_queue_does_not_grow_below_the_highest_rate(shardprof, stages):
    def planned(*flags):
        return shardprof.json("plan", "r.yml", "--stages", stages, "--request-rate", *flags)

    rate = 0.85 * planned("max")["requests_per_s"]
    short, long = (
        planned(rate, *from_file(shardprof, "prompt,gen\n" + "100,100\n" * count))["ttft_p50_s"]
        for count in (2000, 16_000)
    )
    assert long < 1.5 * short


def test_each_replica_gets_requests_of_every_kind(shardprof):
    for rows in ("10,2\n1000,2\n", "1000,2\n10,2\n"):
        flags = (*from_file(shardprof, "prompt,gen\n" + rows), "--request-rate", 0.0001)
        found = shardprof.json("plan", "r.yml", "--stages", 2, "--replicas", 2, *flags)
        assert found["ttft_p99_s"] == pytest.approx(4 * 1.001)


def test_limits_that_no_rate_meets_say_what_a_lone_request_takes(shardprof):
    assert "404 ms for the first token" in refusal(
        shardprof, "--request-rate", "max", "--max-ttft", "0.3s"
    )


def test_a_cache_that_fills_lowers_the_highest_rate(shardprof):
    flags = ("--request-rate", "max", "--memory")
    roomy, tight = (plan(shardprof, *flags, size)["requests_per_s"] for size in ("1GB", "142MB"))
    assert tight < 0.9 * roomy


def test_a_trace_gives_the_rate_the_lengths_and_the_context(shardprof):
    found = plan(shardprof, *from_file(shardprof, CLEAN))
    assert (found["request_rate"], found["context"]) == (pytest.approx(2 / 60), 1068)
    assert (found["ttft_p50_s"], found["ttft_p99_s"]) == pytest.approx((4 * 0.397, 4 * 1.025))


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same(shardprof):
    clean = plan(shardprof, *from_file(shardprof, CLEAN))
    quoted = "".join(
        ",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in CLEAN.splitlines()
    )
    for content in (
        "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,\r\n,,\r\n",
        CLEAN.replace("\n", "\r").rstrip(),
        "sep=;\n"
        + CLEAN.replace(",", ";")
        .replace(".5", ",5")
        .replace("1024", "1.024")
        .replace(";44", ";44,0"),
        "Requests of November\n\n" + CLEAN.replace(",", "\t"),
        quoted.replace("1024", "1,024"),
        *(CLEAN.replace("2023-11-16", day) for day in ("16/11/2023", "16.11.23", "11/2/2023")),
        CLEAN.replace("2023-11-16 18", "11/16/2023 6").replace(".5,", ".5 PM,"),
        "time,prompt,gen\n12/1/23 23:59:50,1024,44\n13/1/23 0:00:10,396,109\n13/1/23 0:00:50,91,16",
        (
            "Note, Output tokens ,Time (s),prompt\n"
            '"a, ""b""\nc",109.0,30,396,\n\n,44,10,1024\né,16,70,91\n'
        ),
    ):
        found = plan(shardprof, *from_file(shardprof, content))
        assert [found[key] for key in KEYS] == pytest.approx([clean[key] for key in KEYS]), content


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt,gen\n5,6\n7,\n", "line 3: the length of the answer is missing"),
        ("prompt,gen\n5,6\n#N/A,6\n", "line 3: the length of the prompt is '#N/A'"),
        ("prompt,gen\n5\n", "line 2: the length of the answer is missing"),
        ("prompt,gen\n-5,6\n", "line 2: the length of the prompt is '-5'"),
        ("prompt,gen\n5.5,6\n", "is '5.5', but must be a whole number"),
        ("prompt,gen\n1,024,6\n", "line 2: it has more cells than the heading"),
        ("5,6\n", "line 1: the requests need a heading"),
        ("in,out\n", "it needs a heading with the columns prompt and gen"),
        ("prompt\tgen\n5\t6\n".encode("utf-16"), "text in UTF-16; save it as CSV"),
        ("prompt,input_tokens,gen\n5,6,7\n", "the columns prompt and input_tokens mean the same"),
        ("prompt,gen\n", "it lists no requests"),
        ('prompt,gen\n"5,6\n', "line 2: a quotation mark is never closed"),
        ("time,prompt,gen\n15:46.7,5,6\n", "if a spreadsheet has shortened it"),
        ("time,prompt,gen\n1/2/23 1:00:00,5,6\n1/3/23 1:00:00,5,6\n", "the day or the month first"),
        ("time,prompt,gen\n1,5,6\n1,5,6\n", "its times give no rate"),
        (
            "prompt,gen\n5,6\n99999,2\n",
            "line 3: this request takes 100001 tokens, but the model has 100000",
        ),
    ],
)
def test_a_bad_file_gets_one_line(shardprof, content, cause):
    line = refusal(shardprof, *from_file(shardprof, content))
    assert "t.csv: " in line
    assert cause in line


def test_a_request_beyond_the_context_is_refused(shardprof):
    line = refusal(shardprof, *from_file(shardprof, CLEAN), "-c", 1000)
    assert "line 2: this request takes 1068 tokens, but the context is 1000" in line


def test_the_report_draws_latency_against_rate(shardprof):
    found = plan(shardprof, "--request-rate", 0.5)
    tails = [point["ttft_p99_s"] for point in found["latency_curve"]]
    assert tails[-1] > 2 * tails[0]
    (shardprof.folder / "p.json").write_text(json.dumps(found))
    shardprof.run("show", "r.yml", "--plan", "p.json", "--html", "r.html")
    page = (shardprof.folder / "r.html").read_text()
    assert "First token against requests a second" in page
    opening = page[page.index("<h1>") : page.index("Use it")]
    assert ">0.5 requests/s<" in opening
    assert opening.count("at the median") == 2
    assert "tokens/s" not in opening
    assert "verify --plan p.json --server" in page
    assert "and not a server" in page
