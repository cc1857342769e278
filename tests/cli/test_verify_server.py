"""`verify --server`, against a stand-in that keeps what it is sent."""

import json
import socket

import pytest

import shardprof as api
from support import openai_server
from support.product import read_yaml
from support.profiles import write_generation_profile

PLAN = ("r.yml", "--stages", 1, "-p", 20, "-n", 4, "--max-sequences", 1)
FEW = ("--request-rate", 5, "--request-count", 3)


@pytest.fixture(autouse=True)
def _profile(shardprof):
    write_generation_profile(shardprof.folder / "r.yml", 4)


def test_it_sends_the_plans_requests_and_does_not_take_pytorchs_times_for_the_servers(shardprof):
    with openai_server.running() as server:
        found = shardprof.json("verify", *PLAN, *FEW, "--server", f"{server.url}/v1/")
        table = shardprof.run("verify", *PLAN, *FEW, "--server", server.url).stdout
    assert (found["server"], found["times_of"], found["requests"]) == ("vllm", "pytorch", 3)
    assert "in PyTorch" in table
    assert "predicted" not in table
    assert found["predicted"]["tpot_p50_s"] == pytest.approx(4 * 0.002)
    assert found["measured"]["ttft_p50_s"] >= 0.006
    assert {(len(one["prompt"]), one["max_tokens"]) for one in server.requests} == {(20, 4)}
    assert len({tuple(one["prompt"]) for one in server.requests}) == len(server.requests)


@pytest.mark.alone
def test_a_calibration_gives_later_plans_the_servers_times(shardprof):
    with openai_server.running(token_s=0.024) as server:
        flags = ("--server", server.url, "--request-rate", 1, "--request-count", 1)
        found = shardprof.json("verify", *PLAN, *flags, "--calibrate", "server.yml")
    # The profile has 8 ms for a token, and the server takes at least three times as long.
    factor = read_yaml(shardprof.folder / "server.yml")["decode"][0]["factor"]
    assert factor > 2.5
    plan = shardprof.json("plan", *PLAN, "--calibration", "server.yml", "--request-rate", 0.1)
    assert plan["times_of"] == found["times_of"] == plan["made_from"]["cuts_for"] == "vllm"
    assert plan["tpot_p50_s"] == pytest.approx(0.008 * factor)
    for flags in ([], ["--calibration", "server.yml"]):
        shardprof.run("plan", *PLAN, *flags, "--request-rate", 0.1, "--html", "page.html")
        assert ("in PyTorch" in (shardprof.folder / "page.html").read_text()) == (not flags)
    other = shardprof.error(
        "plan", *PLAN, "--calibration", "server.yml", "--format", "sglang-serve"
    )
    assert "server.yml is of vllm, but this plan is for sglang" in other
    write_generation_profile(shardprof.folder / "r.yml", 4, model_name="another")
    assert "is of toy" in shardprof.error("plan", *PLAN, "--calibration", "server.yml")


def test_a_calibration_replaces_no_other_file(shardprof):
    before = (shardprof.folder / "r.yml").read_bytes()
    with openai_server.running() as server:
        assert "r.yml" in shardprof.error(
            "verify", *PLAN, "--server", server.url, "--calibrate", "r.yml"
        )
    assert (shardprof.folder / "r.yml").read_bytes() == before
    assert server.keys == []


def test_a_saved_plan_brings_its_requests_and_its_rate(shardprof):
    (shardprof.folder / "t.csv").write_text("prompt,gen\n7,2\n30,3\n")
    flags = (
        "r.yml",
        "--stages",
        1,
        "--requests",
        "t.csv",
        "--request-rate",
        4,
        "--max-sequences",
        2,
    )
    (shardprof.folder / "p.json").write_text(json.dumps(shardprof.json("plan", *flags)))
    with openai_server.running() as server:
        found = shardprof.json("verify", "--plan", "p.json", "--server", server.url, *FEW[2:])
    assert found["request_rate"] == 4
    assert {(len(one["prompt"]), one["max_tokens"]) for one in server.requests} == {(7, 2), (30, 3)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fault": "busy"}, "refuses with 503 Service Unavailable: try later"),
        ({"fault": "stall"}, "has sent no token for 1 s"),
        ({"fault": "short"}, "has ended an answer after 1 of 4 tokens"),
        ({"fault": "page"}, "does not answer /v1/models as OpenAI's API does"),
        ({"context": 23}, "a request takes 24 tokens, but the server's context is 23"),
        ({"owner": "llamacpp"}, "the server is llama.cpp, but the plan is for PyTorch"),
    ],
)
def test_a_server_that_fails_gets_one_line(shardprof, settings, cause):
    with openai_server.running(**settings) as server:
        assert cause in shardprof.error(
            "verify", *PLAN, *FEW, "--server", server.url, "--timeout", 1
        )


def test_python_gets_the_command_and_the_servers_figures(shardprof):
    flags = {"prompt": 20, "gen": 4, "request_rate": 5, "runtime_memory": "1MB"}
    plan = api.plan(shardprof.folder / "r.yml", stages=1, cuts_for="vllm", **flags)
    assert " --max-model-len 24 " in plan.format("vllm-serve")
    assert plan.tpot_p99_s >= plan.tpot_p50_s >= 0.008
    with openai_server.running() as server:
        found = api.verify(plan, server=server.url, request_count=3)
    assert (found.outputs_match, found.data["requests"]) == (None, 3)


def test_it_checks_the_stages_of_the_command_and_names_another_model(shardprof):
    write_generation_profile(shardprof.folder / "r.yml", 4, model_name="org/other")
    flags = ("r.yml", "--stages", 3, "-p", 20, "-n", 4, "--cuts-for", "vllm", "--request-rate", 1)
    flags += ("--latency", "20ms", "--runtime-memory", "1MB", "--max-sequences", 1)
    assert len(shardprof.json("plan", *flags)["stages"]) == 2
    with openai_server.running() as server:
        finished = shardprof.run("verify", *flags, "--server", server.url, "--request-count", 2)
    assert "in 2 stages" in finished.stdout
    assert "calls its model toy, but the profile is of org/other" in finished.stderr


def test_a_port_with_no_server_and_a_rate_beyond_the_server_are_errors(shardprof):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{bound.getsockname()[1]}"
        assert "check that it is running" in shardprof.error("verify", *PLAN, "--server", url)
    with openai_server.running() as server:
        flags = ("--server", server.url, "--request-rate", 500)
        finished = shardprof.run("verify", *PLAN, *flags, status=1)
    assert "cannot keep up with 500 requests/s; the highest rate" in finished.stderr


def test_only_the_given_address_is_contacted(shardprof):
    with openai_server.running() as other:
        shardprof.env |= dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), other.url)
        shardprof.env |= {"no_proxy": "", "NO_PROXY": ""}
        with openai_server.running(fault="redirect", elsewhere=other.url) as server:
            assert "refuses with 307" in shardprof.error("verify", *PLAN, "--server", server.url)
    assert (len(server.keys), other.keys) == (1, [])


def test_the_key_reaches_the_server_and_nothing_else(shardprof):
    shardprof.env["OPENAI_API_KEY"] = "for-another-service"
    with openai_server.running(key="s3cret") as server:
        command = ("verify", *PLAN, *FEW, "--server", server.url)
        assert "set SHARDPROF_API_KEY" in shardprof.error(*command)
        assert server.keys == [None]
        for wrong in ("wrong-s3cret", 'a"b\\s3cret'):
            shardprof.env["SHARDPROF_API_KEY"] = wrong
            assert "s3cret" not in shardprof.error(*command)
        shardprof.env["SHARDPROF_API_KEY"] = "s3cret"
        finished = shardprof.run(*command, "--calibrate", "server.yml", "--format", "json")
        with_key = server.url.replace("//", "//me:s3cret@")
        assert "s3cret" not in shardprof.error("verify", *PLAN, "--server", with_key, status=2)
    assert (
        "s3cret"
        not in finished.stdout + finished.stderr + (shardprof.folder / "server.yml").read_text()
    )
