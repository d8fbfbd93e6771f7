"""Programs that Debian lacks, or has too old. They are installed once, into the tests' cache."""

import shutil

import pytest

from tests.support.mcp.real import installed


def programs(name, *packages):
    """The folder that holds them."""
    if not shutil.which("micromamba"):
        pytest.skip(f"{name} comes from conda-forge, and micromamba is not installed")
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", "{}", "-c", "conda-forge"]
    return installed(name, [*create, *packages]) / "bin"
