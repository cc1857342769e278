"""How well plans for generation come true, at points that were not profiled."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from harness import against, json_of, print_heading, print_row, profile, stdout_of
from tally import COLUMNS, Runs, Tally, interval_cells, memory_cell

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LENGTHS = ("-p", 128, "-n", 32)
_PROMPT, _GEN = 100, 16
_USERS = (1, 4)
TIMES = {"ttft_s": "First token", "tpot_s": "Per token"}
_MEMORY_ERRORS = (-0.02, 0.05)
_MOST_PROFILE_S = 180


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


def report_generation(runs: Runs, folder: Path) -> None:
    profile(folder / "generation.yml", "-m", MODEL, "-p", 2, "-i", 1, "-L", 1)  # fills the cache
    tallies = {(users, key): Tally(key, 0.05) for users in _USERS for key in TIMES}
    for number in runs.until_settled(list(tallies.values())):
        results = folder / f"generation-{number}.yml"
        profile(results, "-m", MODEL, *_LENGTHS, "--threads", 1)
        for users in _USERS:
            lengths = ("-p", _PROMPT, "-n", _GEN, "--users", users)
            verdict = json_of("verify", results, "--stages", 2, *lengths)
            results.with_suffix(f".{users}.json").write_text(json.dumps(verdict))
            for key in TIMES:
                tallies[users, key].verdicts.append(verdict)
    print_heading(["Users", "Time", *COLUMNS])
    for (users, key), tally in tallies.items():
        print_row([str(users), TIMES[key], *tally.cells()])
    print_row(["All", *[""] * 6, *interval_cells(list(tallies.values()))])

    print()
    print_heading(["Figure", "Result"])
    verdicts = [one for tally in tallies.values() for one in tally.verdicts]
    print_row(["Peak RSS of every stage (-2% to +5%)", memory_cell(verdicts, *_MEMORY_ERRORS)])
    ours_s = json_of("verify", results, "--stages", 1, "-p", _PROMPT, "-n", _GEN)["measured"]
    theirs_s = float(stdout_of([sys.executable, __file__, MODEL, _PROMPT]))
    print_row(["A token in one stage", f"{ours_s['tpot_s'] * 1e3:.1f} ms"])
    print_row(["A token in transformers", f"{theirs_s * 1e3:.1f} ms"])
    seconds = profile(folder / "generation.yml", "-m", MODEL, "-p", 512, "-n", 128, "--threads", 1)
    taken = against(f"{seconds:.0f} s", seconds < _MOST_PROFILE_S)
    print_row(["A profile with `-p 512 -n 128` on one thread (180 s)", taken])


if __name__ == "__main__":
    print(_seconds_in_transformers(sys.argv[1], int(sys.argv[2])))
