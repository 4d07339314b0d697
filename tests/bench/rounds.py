"""Timing two things against each other, on a machine whose speed drifts."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple


class Rounds(NamedTuple):
    ours: list[float]
    peers: list[float]
    ratios: list[float]


def alternate(ours: Callable[[], float], peer: Callable[[], float], rounds: int) -> Rounds:
    """Takes both figures in each round."""
    mine, theirs = [], []
    for turn in range(rounds):
        # Each goes first in turn, so that a steady drift favours neither.
        if turn % 2:
            mine.append(ours())
        theirs.append(peer())
        if not turn % 2:
            mine.append(ours())
    return Rounds(mine, theirs, [a / b for a, b in zip(mine, theirs, strict=True)])


def two_cpus() -> list[int]:
    """The first two that this process may use."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        sys.exit("two CPUs are needed")
    return cpus
