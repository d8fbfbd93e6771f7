"""The code of an earlier release, from this repository's history."""

import subprocess

from tests.support.cli import REPOSITORY

# The last one that synced a `.git` file by file.
FILE_BY_FILE = "3861bfb"


def unpack(sbx, release, *parts):
    """Returns the variables that make `sbx` run that release's code."""
    code = sbx.top / "release"
    code.mkdir()
    archive = subprocess.check_output(["git", "archive", release, "sbx", "profiles", *parts], cwd=REPOSITORY)
    subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
    return {"PYTHONPATH": str(code)}
