"""Builds the pod's image by its recipe. With no registry at hand, the base is made of Debian's packages."""

import os
import subprocess

from sbx.images import mirror
from tests.support.cli import CACHE, REPOSITORY
from tests.support.kubernetes import programs

FOLDER = CACHE / "cluster"
BASE, PAUSE, IMAGE = (f"localhost/{name}:test" for name in ("base", "pause", "sbx"))


def archive(image):
    return FOLDER / f"{image.removeprefix('localhost/').partition(':')[0]}.tar"


def main():
    programs()
    FOLDER.mkdir(parents=True, exist_ok=True)
    settings = FOLDER / "storage.conf"
    settings.write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{FOLDER}/built"\nrunroot = "{FOLDER}/run"\n'
    )
    os.environ.update(CONTAINERS_STORAGE_CONF=str(settings), XDG_CACHE_HOME=str(CACHE))

    def buildah(*args):
        return subprocess.check_output(["buildah", *map(str, args)], text=True).strip()

    if not archive(PAUSE).exists():
        root = FOLDER / "debian.tar"
        subprocess.run(["mmdebstrap", "--variant=apt", "trixie", root, mirror.require().main], check=True)
        container = buildah("from", "scratch")
        buildah("add", container, root, "/")
        buildah("commit", container, BASE)
        buildah("config", "--entrypoint", '["/bin/sleep", "infinity"]', container)
        buildah("commit", "--rm", container, f"oci-archive:{archive(PAUSE)}:{PAUSE}")
    # pip in the build must trust what this host does.
    trust = [
        "--volume",
        "/etc/ssl/certs/ca-certificates.crt:/etc/host.crt:ro",
        "--env",
        "PIP_CERT=/etc/host.crt",
    ]
    flags = ["--layers", "--isolation", "chroot", "--pull-never", "--build-arg", f"BASE={BASE}", "-t", IMAGE]
    subprocess.run([REPOSITORY / "scripts/container-image", *flags, *trust], check=True)
    archive(IMAGE).unlink(missing_ok=True)
    buildah("push", IMAGE, f"docker-archive:{archive(IMAGE)}:{IMAGE}")


if __name__ == "__main__":
    main()
