"""Plans for generation, and plans within limits, from made-up figures."""

import json
import re

import pytest

from support.product import read_yaml, warning
from support.profiles import MB, cuts, row, write_generation_profile, write_profile, write_yaml

PLAN = ["plan", "r.yml", "--stages", 4]


@pytest.fixture(autouse=True)
def profile(shardprof):
    """A token takes 16 ms for one user, and 8 ms more for each other one. A prompt takes 808 ms."""
    write_generation_profile(shardprof.folder / "r.yml", 8)


def figures(plan):
    return plan["ttft_s"], plan["tpot_s"], plan["tokens_per_s"]


def test_one_user_is_served_fastest_by_one_host(shardprof):
    plan = shardprof.json(*PLAN, "--latency", "1ms")
    assert (cuts(plan), plan["objective"]) == ([(1, 10)], "latency")
    assert figures(plan) == pytest.approx((0.808, 0.016, 62.5))
    assert (plan["stages"][0]["kv_cache_bytes"], plan["max_context"]) == (8 * 200 * 1000, 100_000)


def test_a_token_crosses_every_link_and_comes_back(shardprof):
    plan = shardprof.json(*PLAN, "--memory", "150MB", "--latency", "3ms", "--bandwidth", "1MB/s")
    assert len(plan["stages"]) == 2
    assert plan["tpot_s"] == pytest.approx(0.016 + (0.003 + 0.001) + (0.003 + 8e-6))
    assert plan["ttft_s"] == pytest.approx(0.808 + (0.003 + 0.1) + (0.003 + 8e-6))


def test_several_users_fill_the_pipeline_unless_latency_is_asked_for(shardprof):
    plan = shardprof.json(*PLAN, "--users", 8)
    assert (len(plan["stages"]), plan["groups"], plan["batch_size"]) == (4, 4, 2)
    assert figures(plan) == pytest.approx((0.808 + 7 * 0.202, 0.024, 8 / 0.024))
    alone = shardprof.json(*PLAN, "--users", 8, "--objective", "latency")
    assert (len(alone["stages"]), alone["tpot_s"]) == (1, pytest.approx(0.072))


def test_the_longest_context_fits_and_one_more_token_does_not(shardprof):
    flags = ["plan", "r.yml", "--stages", 1, "--memory", "500MB", "--users", 4]
    longest = shardprof.json(*flags)["max_context"]
    assert longest == pytest.approx((500 - 180) * MB / (4 * 8000), rel=0.002)
    assert "with --users 4 -c" in warning(shardprof.run(*flags, "-c", longest), "is beyond the 200")
    assert f"a context of {longest}," in shardprof.error(*flags, "-c", longest + 1)


def test_a_window_bounds_the_cache(shardprof):
    write_generation_profile(shardprof.folder / "r.yml", 8, window=50)
    plan = shardprof.json("plan", "r.yml", "--stages", 1, "--memory", "200MB", "-c", 100_000)
    assert plan["stages"][0]["kv_cache_bytes"] == 8 * 50 * 1000


def test_each_way_out_of_a_plan_that_does_not_fit_works(shardprof):
    def flags(context=20_000, users=4, memory=300 * MB):
        return ["plan", "r.yml", "--stages", 2, "-c", context, "--users", users, "--memory", memory]

    ways = r"a context of (\d+), or with (\d+) users?, or with ([\d.]+) MB more"
    context, users, more = re.search(ways, shardprof.error(*flags())).groups()
    for changes in (
        {"context": context},
        {"users": users},
        {"memory": int((300 + float(more)) * MB)},
    ):
        shardprof.run(*flags(**changes))
    shardprof.error(*flags(users=int(users) + 1))
    assert "no shorter context is enough" in shardprof.error(*flags(memory=120 * MB))


@pytest.mark.parametrize(
    ("limits", "users"),
    [
        # 8 users take 24 ms a token, and 7 prompts of 202 ms come among their 99 tokens.
        (["--max-tpot", "39ms"], 8),
        (["--max-tpot", "38ms"], 7),
        (["--max-ttft", "1.5s"], 4),
        (["--max-ttft", "1.5s", "--max-tpot", "25ms"], 4),
        (["--max-tpot", "1s", "--memory", "125MB"], 11),
    ],
)
def test_limits_give_the_most_users_that_they_allow(shardprof, limits, users):
    assert shardprof.json(*PLAN, *limits)["users"] == users
    assert f"{users} users" in shardprof.error(*PLAN, *limits, "--users", users + 1)


def test_limits_that_one_user_misses_name_what_is_possible(shardprof):
    assert "at least 808 ms, and each further one at least 16.0 ms" in shardprof.error(
        *PLAN, "--max-tpot", "9ms"
    )


def test_the_formats_follow_the_plan_and_servers_are_told_their_capacity(shardprof):
    write_generation_profile(shardprof.folder / "slow.yml", 8, token_s=0.003)
    flags = [
        "plan",
        "r.yml",
        "slow.yml",
        "--users",
        8,
        "--memory",
        "400MB",
        "--runtime-memory",
        "100MB",
    ]
    for name in ("sglang", "vllm"):
        finished = shardprof.run(*flags, "--format", name)
        assert finished.stdout in {
            f"{name.upper()}_PP_LAYER_PARTITION={n}\n" for n in ("6,2", "2,6")
        }
    plan = shardprof.json(*flags, "--cuts-for", "vllm")
    capacities = plan["kv_capacity_tokens"], plan["even_split"]["kv_capacity_tokens"]
    # vLLM logs whole contexts of 200, each of which takes two pages of 128.
    fitting = (240 * MB / 6000, 260 * MB / 4000)
    assert capacities == pytest.approx([tokens * 200 / 256 for tokens in fitting], rel=0.005)
    assert all(str(tokens) in finished.stderr for tokens in capacities)
    second = plan["stages"][1]["layer_start"] - 2
    assert (
        f'"layers.{second}": SplitPoint' in shardprof.run(*flags, "--format", "split-spec").stdout
    )
    assert len(json.loads(shardprof.run(*flags, "--format", "device-map").stdout)) == 10


@pytest.mark.parametrize(
    ("server", "partition"), [("vllm", "1,3,4,6,7,9"), ("sglang", "1,3,4,5,6,9")]
)
def test_the_even_split_is_the_servers_own(shardprof, server, partition):
    write_generation_profile(shardprof.folder / "r.yml", 7)
    plan = shardprof.json("plan", "r.yml", "--stages", 3, "--cuts-for", server)
    assert plan["even_split"]["partition"] == partition


def test_the_table_and_the_page_show_time_and_memory_against_context(shardprof):
    flags = [*PLAN, "--users", 4, "--memory", "1GB"]
    assert re.search(r"memory of host-0( +[\d.]+ [MG]B){5} +1.00 GB", shardprof.run(*flags).stdout)
    assert re.search(
        r"total +808 ms +16.0 ms +80.0 MB +8.00 kB", shardprof.run("show", "r.yml").stdout
    )
    (shardprof.folder / "plan.json").write_text(json.dumps(shardprof.json(*flags)))
    shardprof.run("show", "r.yml", "--html", "r.html", "--plan", "plan.json")
    page = (shardprof.folder / "r.html").read_text()
    for part in (
        "Prefill per layer",
        "Decode per layer",
        "Time against context",
        "Per token: 16.0 ms",
    ):
        assert part in page
    assert page.count("with a limit of 1.00 GB") == 4


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ([*PLAN, "-c", 100_001], 2, "beyond the 100000 positions"),
        ([*PLAN, "--max-latency", "1s"], 2, "is for forward passes"),
        (["plan", "f.yml", "--stages", 2, "--users", 2], 2, "of a forward pass"),
        (["plan", "f.yml", "r.yml"], 1, "workload: a forward pass in f.yml"),
        (["compare", "f.yml", "r.yml"], 1, "do not compare"),
        (["convert", "models", "-i", "r.yml"], 1, "no place for a cache"),
    ],
)
def test_generation_and_forward_passes_are_not_mixed_up(shardprof, command, status, cause):
    write_profile(shardprof.folder / "f.yml", [1] * 10)
    assert cause in shardprof.error(*command, status=status)


@pytest.mark.parametrize(
    ("limit", "batch", "stages"), [("1s", 16, 4), ("350ms", 4, 4), ("125ms", 4, 3), ("55ms", 1, 2)]
)
def test_a_limit_on_latency_chooses_the_batch_size_and_the_cut(shardprof, limit, batch, stages):
    for size, time in ((1, 0.01), (4, 0.025), (16, 0.08)):
        write_profile(shardprof.folder / f"b{size}.yml", [row(time / 3)] * 12, batch_size=size)
    files = ["b1.yml", "b4.yml", "b16.yml", "--latency", "11ms", "--max-latency"]
    plan = shardprof.json("plan", "--stages", 4, *files, limit)
    assert (plan["batch_size"], len(plan["stages"])) == (batch, stages)

    write_yaml(shardprof.folder / "c.yml", {"types": {"box": {"hosts": 4}}})
    assert cuts(shardprof.json("plan", "--cluster", "c.yml", *files, limit)) == cuts(plan)
    assert "the least latency is 40.0 ms" in shardprof.error("plan", "--stages", 4, *files, "39ms")


def test_the_most_users_are_found_where_a_larger_batch_is_quicker(shardprof):
    results = read_yaml(shardprof.folder / "r.yml")
    for layer in results["profile_data"][1:-1]:
        layer["points"] += [
            {"phase": "decode", "batch": batch, "context": context, "time": time, "peak_bytes": 0}
            for batch, time in ((2, 0.004), (3, 0.001))
            for context in (4, 200)
        ]
        layer["points"][0]["time"] = 0.0  # The prompts take no time.
    write_yaml(shardprof.folder / "r.yml", results)
    plan = ["plan", "r.yml", "--stages", 1]
    times = {users: shardprof.json(*plan, "--users", users)["tpot_s"] for users in range(1, 13)}
    for limit in (0.009, 0.017, 0.025, 0.05):
        most = max(users for users, time in times.items() if time <= limit)
        assert shardprof.json(*plan, "--max-tpot", f"{limit}s")["users"] == most
    assert "they allow 3 users" in shardprof.error(*plan, "--max-tpot", "9ms", "--users", 2)


def test_a_batch_is_warned_of_beyond_its_own_longest_context(shardprof):
    results = read_yaml(shardprof.folder / "r.yml")
    results["generation"]["context"] = 1000
    for layer in results["profile_data"]:
        layer["points"].append({**layer["points"][2], "context": 1000})
    write_yaml(shardprof.folder / "r.yml", results)
    plan = ["plan", "r.yml", "--stages", 1, "-n", 900]
    assert "beyond" not in shardprof.run(*plan).stderr
    assert "--users 8 -c 1000" in warning(shardprof.run(*plan, "--users", 8), "beyond the 200")
    assert re.search(r"\n +1000 +[\d.]+ ms +~[\d.]+ ms", shardprof.run("show", "r.yml").stdout)


def test_a_way_out_may_take_a_shorter_prompt_or_two_changes(shardprof):
    plan = ["plan", "r.yml", "--stages", 1, "--memory", "190MB"]
    line = shardprof.error(*plan, "-p", 100, "--users", 20)
    context, prompt, gen = re.search(r"a context of (\d+) \(-p (\d+) -n (\d+)\)", line).groups()
    shardprof.run(*plan, "--users", 20, "-c", context, "-p", prompt, "-n", gen)
    line = shardprof.error(*plan, "-c", 50_000, "--users", 4000)
    shardprof.run(*plan, "-c", re.search(r"1 user at a context of (\d+)", line)[1])


def test_a_limit_comes_before_the_objective_and_binds_the_even_split(shardprof):
    flags = [*PLAN, "--users", 8, "--objective", "latency", "--max-tpot", "39ms"]
    plan = shardprof.json(*flags)
    assert (plan["objective"], plan["tpot_s"]) == ("throughput", pytest.approx(0.024))
    assert not plan["even_split"]["within_limits"]
    assert "is not within the limits" in shardprof.run(*flags).stdout


def test_a_batch_with_one_point_grows_with_the_context_as_its_neighbours_do(shardprof):
    results = read_yaml(shardprof.folder / "r.yml")
    for layer in results["profile_data"][1:-1]:
        layer["points"] = (
            [
                {
                    "phase": "decode",
                    "batch": batch,
                    "context": context,
                    "time": time,
                    "peak_bytes": 0,
                }
                for batch, context, time in [
                    *((size, n, 1e-5 * size * n) for size in (4, 8) for n in (4, 200)),
                    *((size, n, 9) for size in (2, 3) for n in (4, 200)),  # so one group is best
                    (5, 4, 0.1),
                ]
            ]
            + layer["points"][:3]
        )
    write_yaml(shardprof.folder / "r.yml", results)
    finished = shardprof.run("plan", "r.yml", "--stages", 1, "--users", 5, "--format", "json")
    assert json.loads(finished.stdout)["tpot_s"] == pytest.approx(8 * (0.1 + 1e-5 * 5 * (150 - 4)))
    assert "beyond" not in finished.stderr


def test_the_throughput_that_can_be_kept_up_counts_the_prompts(shardprof):
    plan = shardprof.json(*PLAN, "--users", 8)
    answer_s = 0.808 + 7 * 0.202 + 99 * 0.024
    assert plan["requests_per_s"] == pytest.approx(8 / answer_s)
    assert plan["sustained_tokens_per_s"] == pytest.approx(800 / answer_s)
    assert plan["loaded_tpot_s"] == pytest.approx(0.024 + 7 * 0.202 / 99)
    assert (
        "\nThroughput  174 tokens/s (1.74 requests/s)" in shardprof.run(*PLAN, "--users", 8).stdout
    )


def test_a_limit_on_tokens_holds_at_the_full_context(shardprof):
    """A block takes 10 us for each token of the context."""
    results = read_yaml(shardprof.folder / "r.yml")
    for layer in results["profile_data"][1:-1]:
        layer["time"] = 150e-5
        for point in layer["points"][1:]:
            point["time"] = point["context"] * 1e-5
    write_yaml(shardprof.folder / "r.yml", results)
    flags = [*PLAN, "--users", 1, "-c", 1000, "--max-tpot"]
    assert shardprof.json(*flags, "81ms")["tpot_s"] == pytest.approx(0.012)
    assert "80.0 ms at a context of 1000" in shardprof.error(*flags, "79ms")


def test_a_limit_finds_the_cut_that_suits_the_prompts_where_the_tokens_cut_misses_it(shardprof):
    """The first four blocks take nine times as long over a prompt as the others."""
    results = read_yaml(shardprof.folder / "r.yml")
    for layer in results["profile_data"][1:5]:
        layer["points"][0]["time"] *= 9
    write_yaml(shardprof.folder / "r.yml", results)
    flags = ["plan", "r.yml", "--stages", 2, "--users", 8]
    assert cuts(shardprof.json(*flags))[0] == (1, 5)
    # The second stage's 6 blocks take 2 x 5 ms each for a token, and 22 x 101 ms for a prompt.
    least_s = 0.060 + 7 * 22 * 0.101 / 99
    plan = shardprof.json(*flags, "--max-tpot", f"{least_s * 1.001}s")
    assert (cuts(plan)[0], plan["loaded_tpot_s"]) == ((1, 3), pytest.approx(least_s))
    assert "no plan for 8 users" in shardprof.error(*flags, "--max-tpot", f"{least_s * 0.999}s")


def test_a_plan_inherits_the_profiles_context_and_users(shardprof):
    def planned(*flags, **given):
        generation = {"prompt": 100, "gen": 100, "context": 200, "users": 1} | given
        write_generation_profile(shardprof.folder / "r.yml", 8, generation=generation)
        plan = shardprof.json(*PLAN, *flags)
        return plan["context"], plan["users"]

    assert planned(context=2048, users=4) == (2048, 4)
    assert planned("-c", 300, "--users", 2, context=2048, users=4) == (300, 2)
    assert planned("-p", 3000, context=2048) == (3100, 1)
    assert planned("-p", 10) == (110, 1)
    assert planned("-p", 10, context_given=True) == (200, 1)


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_servers_plan_uses_its_hosts_unless_its_users_are_given(shardprof, server):
    flags = [*PLAN, "--runtime-memory", "100MB", "--latency", "1ms"]
    assert shardprof.run(*flags, "--format", server).stdout.endswith("=2,2,2,2\n")
    plan = shardprof.json(*flags, "--cuts-for", server)
    assert (plan["users"], plan["objective"]) == (32, "throughput")
    assert shardprof.json(*flags, "--cuts-for", server, "--memory", "125MB")["users"] == 11
    assert shardprof.run(*flags, "--format", server, "--users", 1).stdout.endswith("=8\n")
