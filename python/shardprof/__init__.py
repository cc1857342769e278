"""Profiles a neural network layer by layer, plans its split across devices, and runs the plan.

Each function runs the command of its name. Keyword arguments are that command's long flags, with
underscores. docs/python.md has examples.
"""

from shardprof._plan import Plan, Stage, Verification, plan, verify
from shardprof._program import Error, UsageError
from shardprof._results import Results, Row, load, profile
from shardprof._tune import Tuning, tune

__all__ = [
    "Error",
    "Plan",
    "Results",
    "Row",
    "Stage",
    "Tuning",
    "UsageError",
    "Verification",
    "load",
    "plan",
    "profile",
    "tune",
    "verify",
]
