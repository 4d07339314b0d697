"""Counting programs' instructions on rxe, in the lab's guest."""

import argparse
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from commands import TESTS, output_of

DEBIANS = r"/usr/lib/[\w-]+"


class Run(NamedTuple):
    command: str
    library_path: str = ""


def add_keep_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave callgrind's files here")


@contextmanager
def workspace(keep: Path | None) -> Iterator[Path]:
    """That folder, or else a temporary one."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def run_in_guest(folder: Path, runs: Mapping[str, Run]) -> None:
    """Runs each in the folder, in one boot. Its profile is NAME.out, and its output NAME.txt."""
    steps = [
        f"LD_LIBRARY_PATH={shlex.quote(library_path)} valgrind -q --tool=callgrind "
        f"--callgrind-out-file={name}.out {command} >{name}.txt"
        for name, (command, library_path) in runs.items()
    ]
    script = " && ".join([f"cd {shlex.quote(str(folder))}", *steps])
    output_of(TESTS / "lab/rdma-vm", "-w", folder, script)


def require_libraries(folder: Path, name: str, *patterns: str) -> None:
    """Exits unless the libibverbs and C providers that ran code are those that the patterns say."""
    profile = (folder / f"{name}.out").read_text()
    ran = set(re.findall(r"^c?ob=\(\d+\) (.*/(?:libibverbs\.so|lib\w+-rdmav).*)$", profile, re.M))
    matches = [{path for path in ran if re.fullmatch(pattern, path)} for pattern in patterns]
    if not all(matches) or ran.difference(*matches):
        sys.exit(f"the run of {name} used the wrong libraries: {sorted(ran)}")


def require_rdma_core(folder: Path, name: str) -> None:
    """Debian's library loads all its providers."""
    library, rxe = rf"{DEBIANS}/libibverbs\.so.*", rf"{DEBIANS}/libibverbs/librxe-rdmav.*"
    require_libraries(folder, name, library, rxe, rf"{DEBIANS}/libibverbs/.*")


def inclusive_counts(folder: Path, name: str) -> dict[str, int]:
    """Those of the functions whose names start with `measure_`."""
    options = ("--inclusive=yes", "--threshold=100", "--auto=no")
    report = output_of("callgrind_annotate", *options, folder / f"{name}.out")
    rows = re.findall(r"^ *([\d,]+) .*:(measure_\w+) \[", report, re.MULTILINE)
    return {function: int(count.replace(",", "")) for count, function in rows}
