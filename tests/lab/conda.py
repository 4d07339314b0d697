"""Installs the newest build of a conda-forge package, and nothing else: conda.py SPEC PREFIX"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, install


async def main(wanted: str, prefix: Path) -> None:
    cache = prefix.with_name(".cache")
    # What our packages need beside themselves, such as libnl, Debian has.
    found = await Gateway(cache).query(["conda-forge"], ["linux-64"], [wanted], recursive=False)
    if not found[0]:
        sys.exit(f"conda-forge has no {wanted}")
    newest = max(found[0], key=lambda build: (build.version, build.build_number))
    await install([newest], prefix, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
    # rattler's threads now and then crash an interpreter that is shutting down.
    os._exit(0)
