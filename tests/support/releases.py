"""The code and the manual of an earlier release, from this repository's history."""

import subprocess

from tests.support.cli import REPOSITORY

FIRST = "66ded50"
# The last one that synced a `.git` file by file.
FILE_BY_FILE = "3861bfb"


def extract(release, folder, *parts):
    archive = subprocess.check_output(["git", "archive", release, *parts], cwd=REPOSITORY)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def unpack(sbx, release, *parts):
    """Returns the variables that make `sbx` run that release's code."""
    code = sbx.top / "release"
    code.mkdir()
    extract(release, code, "sbx", "profiles", *parts)
    return {"PYTHONPATH": str(code)}
