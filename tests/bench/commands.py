"""Running the programs that a benchmark needs."""

import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]


def output_of(*command: str | Path) -> str:
    """Runs a command at the top of the checkout, and exits if it fails."""
    done = subprocess.run(command, cwd=TESTS.parent, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stdout}{command[0]} exited with {done.returncode}")
    return done.stdout
