"""Installs the newest build of one release of conda-forge's rdma-core: conda.py RELEASE PREFIX"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, install


async def main(release: str, prefix: Path) -> None:
    cache, wanted = prefix.with_name(".cache"), f"rdma-core {release}.*"
    # Only libnl is needed beside it, and Debian's serves.
    found = await Gateway(cache).query(["conda-forge"], ["linux-64"], [wanted], recursive=False)
    if not found[0]:
        sys.exit(f"conda-forge has no {wanted}")
    newest = max(found[0], key=lambda build: (build.version, build.build_number))
    await install([newest], prefix, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
    # rattler's threads now and then crash an interpreter that is shutting down.
    os._exit(0)
