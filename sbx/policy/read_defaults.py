"""Runs in a temporary guest. Downloads package clients, and prints the default hosts that they hold.

Its argument is the chosen part of profiles/clients.toml, as JSON. Nothing that it downloads is run.
"""

import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _first_match(package: Path, wanted: re.Pattern[str]) -> bytes:
    if package.suffix == ".whl":
        with zipfile.ZipFile(package) as wheel:
            return next(map(wheel.read, filter(wanted.search, wheel.namelist())), b"")
    unpack = ["dpkg-deb", "--fsys-tarfile"] if package.suffix == ".deb" else ["gzip", "-dc"]
    with subprocess.Popen([*unpack, package], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as stream:
        with tarfile.open(fileobj=stream.stdout, mode="r|", bufsize=1 << 18) as archive:
            for member in archive:
                if member.isfile() and wanted.search(member.name) and (file := archive.extractfile(member)):
                    if not member.name.endswith(".jar"):
                        return file.read()
                    with zipfile.ZipFile(io.BytesIO(file.read())) as jar:
                        return b"\n".join(map(jar.read, jar.namelist()))
        return b""


def _download(command: list[str], folder: Path) -> list[Path]:
    folder.mkdir()
    subprocess.run(command, cwd=folder, stdout=sys.stderr, check=False)
    return sorted(folder.iterdir())


def _packages(clients: dict[str, Any], top: Path) -> Iterator[tuple[str, Path]]:
    # One run of apt for all, since each spends seconds on reading its lists.
    if wanted := [each for client in clients.values() for each in client["debian"]]:
        options = ["-qq", "-o", "Acquire::Languages=none", "-o", "APT::Sandbox::User=root"]
        subprocess.run(["apt-get", *options, "update"], stdout=sys.stderr, check=False)
        for package in _download(["apt-get", *options, "download", *wanted], top / "debian"):
            for name, client in clients.items():
                if any(re.fullmatch(each, package.name.partition("_")[0]) for each in client["debian"]):
                    yield name, package
    for name, client in clients.items():
        for key, command in (
            ("npm", "npm pack --silent"),
            ("pip", "pip download --quiet --no-deps --only-binary :all:"),
        ):
            if client[key]:
                yield from ((name, each) for each in _download([*command.split(), client[key]], top / name))


def main(clients: dict[str, Any]) -> None:
    found: dict[str, list[str]] = {name: [] for name in clients}
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        for name, package in _packages(clients, Path(top)):
            content = _first_match(package, re.compile(clients[name]["file"]))
            found[name] += {each.decode() for each in re.findall(clients[name]["pattern"].encode(), content)}
    print(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
