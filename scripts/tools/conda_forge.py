"""Install conda-forge packages into a new prefix: conda_forge.py PREFIX PACKAGE..."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

TOOLS_DIRECTORY = Path(__file__).resolve().parents[2] / ".tools"


def print_message(message: str) -> None:
    print(message, file=sys.stderr)


def create_environment(prefix: Path, *packages: str) -> bool:
    """Return True on success. An installed conda client is preferred, for its mirror settings."""
    shutil.rmtree(prefix, ignore_errors=True)
    client = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if client:
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        return _run_command(client, "create", *options, "--prefix", str(prefix), *packages)
    rattler_directory = str(TOOLS_DIRECTORY / "rattler")
    pip_install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade"]
    if not _run_command(*pip_install, "--target", rattler_directory, "py-rattler"):
        return False
    sys.path.append(rattler_directory)
    try:
        asyncio.run(_install_with_rattler(prefix, packages))
    except Exception as error:
        print_message(str(error))
        return False
    return True


async def _install_with_rattler(prefix: Path, packages: tuple[str, ...]) -> None:
    import rattler

    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=virtual_packages)
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


def _run_command(*command: str) -> bool:
    return subprocess.run(command, stdout=sys.stderr).returncode == 0


if __name__ == "__main__":
    sys.exit(not create_environment(Path(sys.argv[1]), *sys.argv[2:]))
