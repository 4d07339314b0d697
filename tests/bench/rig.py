"""Running perftest on shm0, and its peers, pinned to two CPUs."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from signal import SIGKILL

from commands import output_of as run
from rounds import two_cpus

BENCH = Path(__file__).resolve().parent
LIMIT_SECONDS = 120


class Unit(Enum):
    NANOSECONDS = "{:,.0f} ns"
    MESSAGES = "{:.2f} M/s"
    MEBIBYTES = "{:,.0f} MiB/s"
    KIBIBYTES = "{:,.0f} KiB"


@contextmanager
def started(
    command: str, cpus: list[int], variables: Mapping[str, str]
) -> Iterator[subprocess.Popen[str]]:
    """A pinned program, which ends with the block, and its children with it."""
    with subprocess.Popen(
        ["taskset", "-c", ",".join(map(str, cpus)), *command.split()],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, SIGKILL)


def output_of(process: subprocess.Popen[str]) -> str:
    try:
        output, _ = process.communicate(timeout=LIMIT_SECONDS)
    except subprocess.TimeoutExpired as error:
        sys.exit(str(error))
    if process.returncode:
        sys.exit(f"{output}{process.args!r} exited with {process.returncode}")
    return output


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def listens(port: int) -> bool:
    tables = (table.read_text() for table in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table.splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


@dataclass(frozen=True)
class Rig:
    """Runs each program once, and returns its figure."""

    folder: Path
    fabrics: Path
    cpus: list[int]
    shorten_by: int
    libraries: Path
    # The variable that asks for a layer, if any.
    layer: str | None = None

    def under(self, layer: str) -> "Rig":
        return replace(self, layer=layer)

    def on(self, libraries: Path) -> "Rig":
        """The same on the libibverbs.so.1, or else the libibverbs.so, in that folder."""
        names = [libraries.resolve() / name for name in ("libibverbs.so.1", "libibverbs.so")]
        library = next(filter(Path.exists, names), None)
        if library is None:
            sys.exit(f"{libraries} has no libibverbs.so.1 or libibverbs.so")
        links = Path(tempfile.mkdtemp(dir=self.folder))
        (links / "libibverbs.so.1").symlink_to(library)
        return replace(self, libraries=links)

    def on_shm0(self, direct: bool = False) -> dict[str, str]:
        """Each build has a fabric of its own, as two versions of the layout refuse each other."""
        return {
            "LD_LIBRARY_PATH": str(self.libraries),
            "IBVRS_SHM": "1",
            "IBVRS_FABRIC": str(self.fabrics / self.libraries.name),
            **({"IBVRS_SHM_DIRECT": "1"} if direct else {}),
            **({self.layer: "1"} if self.layer else {}),
        }

    def pair(self, tool: str, variables: Mapping[str, str]) -> str:
        """The last line that the client prints."""
        port = free_port()
        with started(f"{tool} -p {port}", self.cpus[:1], variables) as server:
            while not listens(port) and server.poll() is None:
                time.sleep(0.005)
            with started(f"{tool} -p {port} 127.0.0.1", self.cpus[1:], variables) as client:
                report = output_of(client)
            output_of(server)
        return report.splitlines()[-1]

    def perftest(self, tool: str, unit: Unit, size: int, count: int, direct: bool) -> float:
        output, scale = {
            Unit.NANOSECONDS: ("latency", 1000),
            Unit.MESSAGES: ("message_rate --noPeak", 1),
            Unit.MEBIBYTES: ("bandwidth --noPeak", 1),
        }[unit]
        options = f"-d shm0 -F -n {count // self.shorten_by} --output={output}"
        if "atomic" not in tool:
            options += f" -s {size}"
        return float(self.pair(f"{tool} {options}", self.on_shm0(direct))) * scale

    def ucx(self, test: str, unit: Unit, size: int, count: int) -> float:
        column, scale = {
            Unit.NANOSECONDS: (3, 1000),
            Unit.MEBIBYTES: (5, 1),
            Unit.MESSAGES: (7, 1e-6),
        }[unit]
        count //= self.shorten_by
        tool = f"ucx_perftest -t {test} -s {size} -n {count} -w {count // 20} -f -v"
        return float(self.pair(tool, {"UCX_TLS": "sm"}).split(",")[column]) * scale

    def own(self, command: str, figure: str) -> float:
        """One of the C programs beside this file, which print lines of a name and a number."""
        with started(f"{self.folder}/{command}", self.cpus, self.on_shm0()) as program:
            lines = (line for line in output_of(program).splitlines() if "ibvrs:" not in line)
            return float(dict(map(str.split, lines))[figure])

    def floor(self, means: str, unit: Unit, size: int, count: int) -> float:
        figure = "latency_ns" if unit is Unit.NANOSECONDS else "MiB_per_s"
        return self.own(f"floor {means} {figure} {size} {count // self.shorten_by}", figure)

    def crowd(self, qps: int, regions: int, figure: str) -> float:
        return self.own(f"crowd {qps} {regions} {400_000 // self.shorten_by}", figure)

    def hosts(self, count: int, figure: str) -> float:
        return self.own(f"all_to_all {count}", figure)

    def register(self, size: int, count: int, figure: str = "latency_ns") -> float:
        return self.own(f"register {size} {count // self.shorten_by}", figure)


@contextmanager
def prepared(libraries: Path | None, shorten_by: int = 1) -> Iterator[Rig]:
    """A rig on the library in that folder, or on a release build."""
    libdir = ("cargo", "run", "--quiet", "--release", "-p", "ibvrs", "--", "libdir")
    libraries = libraries or Path(run(*libdir).strip())
    # The rows that do not ask for direct mode measure the default.
    os.environ.pop("IBVRS_SHM_DIRECT", None)
    # A fabric holds the shared memory, so it must not be on a disk.
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory(dir="/dev/shm") as fabrics,
    ):
        folder = Path(scratch)
        for name in ("floor", "crowd", "register", "all_to_all"):
            flags = [] if name == "floor" else ["-libverbs"]
            run("cc", "-O2", BENCH / f"{name}.c", "-o", folder / name, *flags)
        yield Rig(folder, Path(fabrics), two_cpus(), shorten_by, libraries).on(libraries)
