"""Installs conda-forge's packages with py-rattler, since Debian has no conda client.

Usage: conda.py PREFIX [--no-deps] SPEC...
"""

import asyncio
import os
import sys

import rattler


async def install(prefix, specs, with_dependencies):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    named = [rattler.MatchSpec(spec) for spec in specs]
    records = [r for r in records if with_dependencies or any(spec.matches(r) for spec in named)]
    # The prefix appears only when it is whole.
    partial = prefix + ".partial"
    await rattler.install(records, partial, alternative_target_prefix=prefix, show_progress=False)
    os.rename(partial, prefix)


prefix, *words = sys.argv[1:]
asyncio.run(install(prefix, [word for word in words if word != "--no-deps"], "--no-deps" not in words))
# Now and then the interpreter crashes as it shuts down, while rattler's threads still run.
os._exit(0)
