"""The sums behind the figures in docs/benchmarks.md."""

from tally import COLUMNS, Tally


def verdict(predicted, measured, without_drift):
    return {
        "predicted": {"tpot_s": predicted, "tpot_interval_s": [predicted - 5, predicted + 5]},
        "measured": {"tpot_s": measured},
        "errors": {"tpot_s": {"total": predicted / measured - 1, "model": without_drift}},
    }


def test_runs_without_a_reference_have_errors_but_no_drift():
    runs = [verdict(predicted, 100, None) for predicted in (102, 96, 108)]
    cells = Tally("tpot_s", 0.05, verdicts=runs).cells()
    assert len(cells) == len(COLUMNS)
    assert cells[:3] == ["3", "4.0%", "8.0%"]
    assert cells[4:6] == ["", ""]
    assert cells[6] == "**2 of 3 (miss)**"


def test_errors_of_opposite_signs_do_not_cancel():
    runs = [verdict(104, 100, 0.01), verdict(96, 100, -0.03)]
    cells = Tally("tpot_s", 0.05, verdicts=runs).cells()
    assert cells[1:3] == ["4.0%", "4.0%"]
    assert cells[4:6] == ["2.0%", "3.0%"]
