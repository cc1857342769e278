"""How well plans for generation come true, at points that were not profiled."""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

from harness import against, json_of, print_heading, print_row, profile, read_yaml, stdout_of

MODELS = {"SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "openai-community/gpt2"}
_LENGTHS = ("-p", 512, "-n", 128)
_GEN = 24
# Stages, users and the prompt.
_CASES = ((1, 1, 400), (1, 10, 40), (2, 1, 100), (2, 2, 180), (2, 10, 40))
_MOST_ERROR = 0.1
_MEMORY_ERRORS = (-0.02, 0.05)
_MOST_PROFILE_S = 180


def _verify(results: Path, stages: int, users: int, prompt: int) -> Any:
    """Two stages are cut as for many users, since one user would be given one stage."""
    last = read_yaml(results)["layers"]
    cut = json_of("plan", results, "--stages", 2, "--users", 64)["stages"][0]["layer_end"]
    partition = f"1,{last}" if stages == 1 else f"1,{cut},{cut + 1},{last}"
    lengths = ("-p", prompt, "-n", _GEN, "--users", users)
    return json_of("verify", results, "--partition", partition, *lengths)


def _errors(verdicts: list[Any], key: str) -> str:
    errors = sorted(one["predicted"][key] / one["measured"][key] - 1 for one in verdicts)
    middle = statistics.median(errors)
    text = f"{middle:+.1%} ({errors[0]:+.1%} to {errors[-1]:+.1%})"
    return against(text, abs(middle) <= _MOST_ERROR)


def _memory_errors(verdicts: list[Any]) -> str:
    errors = sorted(
        predicted["peak_rss_bytes"] / measured["peak_rss_bytes"] - 1
        for one in verdicts
        for predicted, measured in zip(
            one["predicted"]["stages"], one["measured"]["stages"], strict=True
        )
    )
    is_met = _MEMORY_ERRORS[0] <= errors[0] and errors[-1] <= _MEMORY_ERRORS[1]
    return against(f"{errors[0]:+.1%} to {errors[-1]:+.1%}", is_met)


def _seconds_in_transformers(source: str, prompt: int) -> float:
    """From one token of `generate` to the next, on one thread."""
    import torch  # noqa: PLC0415 (only in a process of its own)
    import transformers  # noqa: PLC0415

    torch.set_num_threads(1)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    moments: list[float] = []
    model.register_forward_hook(lambda *_: moments.append(time.perf_counter()))
    ids = torch.randint(3, 1000, (1, prompt))
    means = []
    for _ in range(4):
        moments.clear()
        model.generate(ids, min_new_tokens=_GEN, max_new_tokens=_GEN, do_sample=False)
        means.append((moments[-1] - moments[0]) / (_GEN - 1))
    return statistics.median(means[1:])


def report_generation(runs: int, folder: Path) -> None:
    print_heading(
        [
            *("Model", "Stages", "Users", "Batch", "Prompt", "First token (10%)"),
            *("Per token (10%)", "Peak RSS of every stage (-2% to +5%)"),
        ]
    )
    speeds: list[Any] = []
    for name, source in MODELS.items():
        results = folder / f"generation-{name}.yml"
        profile(results, "-m", source, "-p", 2, "-i", 1, "-L", 1)  # fills the cache
        verdicts: dict[tuple[int, int, int], list[Any]] = {case: [] for case in _CASES}
        profile_s, theirs_s = [], []
        for _ in range(runs):
            profile_s.append(profile(results, "-m", source, *_LENGTHS, "--threads", 1))
            for case in _CASES:
                verdicts[case].append(_verify(results, *case))
                if case == _CASES[0]:
                    theirs_s.append(float(stdout_of([sys.executable, __file__, source, case[2]])))
        for (stages, users, prompt), own in verdicts.items():
            batches = "/".join(sorted({str(-(-users // one["groups"])) for one in own}))
            cells = [name, str(stages), str(users), batches, str(prompt)]
            print_row([*cells, _errors(own, "ttft_s"), _errors(own, "tpot_s"), _memory_errors(own)])
        ours_s = [one["measured"]["tpot_s"] for one in verdicts[_CASES[0]]]
        speeds.append([name, *(statistics.median(each) for each in (profile_s, ours_s, theirs_s))])

    print()
    print_heading(["Model", "Profile on one thread (180 s)", "Token in verify", "In transformers"])
    for name, seconds, ours, theirs in speeds:
        taken = against(f"{seconds:.0f} s", seconds < _MOST_PROFILE_S)
        print_row([name, taken, f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms"])


if __name__ == "__main__":
    print(_seconds_in_transformers(sys.argv[1], int(sys.argv[2])))
