"""A real container registry on loopback, with images that are unpacked from Debian's packages."""

import gzip
import hashlib
import io
import json
import ssl
import tarfile
import tempfile
from pathlib import Path

import httpx2

from sbx.base.arch import native
from sbx.base.files import locked, write_atomic
from sbx.config.reader import read_toml
from sbx.http import transports
from sbx.images import build, mirror
from sbx.images.build import BaseImageSpec
from tests.support.cli import CACHE, REPOSITORY, using
from tests.support.servers import start_program

HOST = "registry.example.test"
_PASSWD = "root:x:0:0::/root:/bin/bash\ndev:x:1234:1234::/home/dev:/bin/bash\npostgres:x:999:999::/:/bin/sh\n"
_GROUP = "root:x:0:\ndev:x:1234:\npostgres:x:999:\nstaff:x:50:dev\n"
# What packages only bring along.
_LEFT_OUT = (
    "usr/share/man",
    "usr/share/perl",
    "usr/share/i18n",
    "usr/lib/x86_64-linux-gnu/perl",
    "libLLVM",
    "libz3",
)
PACKAGES = {
    "python": ["python3", "git", "curl"],
    "postgres": ["postgresql-17"],
    "busybox": ["busybox-static", "musl"],
}
# As the official image starts, without its scripts.
POSTGRES = """export PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
test -e /data/PG_VERSION || initdb -D /data --no-sync -A trust
echo host all all all trust >>/data/pg_hba.conf
exec postgres -D /data -k /tmp -h '*'"""


def tar_of(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def _pack(root):
    def owned(member):
        member.uid = member.gid = {"./home/dev": 1234, "./data": 999}.get(member.name, 0)
        member.uname = member.gname = ""
        return None if any(each in member.name for each in _LEFT_OUT) else member

    for name in ("tmp", "etc", "home/dev", "root", "data"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "tmp").chmod(0o1777)
    (root / "data").chmod(0o700)
    (root / "etc/passwd").write_text(_PASSWD)
    (root / "etc/group").write_text(_GROUP)
    if not (root / "usr/bin/sh").exists():
        for tool in ("sh", "cat", "sleep", "uname", "mkdir", "grep", "sed", "env", "id", "ls", "test"):
            (root / "usr/bin" / tool).symlink_to("busybox")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(root, ".", filter=owned)
    return packed.getvalue()


def layer(sbx, name):
    """A tar file, which is kept in the tests' cache."""
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    kept = CACHE / "oci" / f"{name}-{recipe}.tar"
    kept.parent.mkdir(parents=True, exist_ok=True)
    with locked(kept.with_suffix(".lock")), using(sbx):
        if not kept.exists():
            spec = read_toml(REPOSITORY / "images/default.toml", BaseImageSpec)
            with tempfile.TemporaryDirectory(dir=sbx.top) as work, transports.download_client() as http:
                sources = build.sources(mirror.require(), spec.suite, native())[:1]
                repository = build.AptRepository(http, Path(work), sources, spec.keys)
                packages = build.closure(repository.packages[sources[0]], PACKAGES[name])
                if name == "busybox":  # like Alpine: none of Debian's essential packages, and so no glibc
                    packages = [each for each in packages if each.text.split()[1] in PACKAGES[name]]
                repository.fetch(packages, lambda _: None)
                repository.unpack(packages, Path(work, "root"))
                write_atomic(kept, _pack(Path(work, "root")))
    return kept.read_bytes()


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def image_config(tar, **settings):
    config = {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", "FROM_IMAGE=yes"]} | settings
    layers = {"type": "layers", "diff_ids": [_digest(tar)]}
    return json.dumps({"architecture": "amd64", "os": "linux", "config": config, "rootfs": layers}).encode()


class Registry:
    def __init__(self, internet, folder):
        certificate, key = map(str, internet.authority.issue(HOST))

        def command(port):
            http = {"addr": f"127.0.0.1:{port}", "tls": {"certificate": certificate, "key": key}}
            settings = {
                "version": 0.1,
                "storage": {"filesystem": {"rootdirectory": str(folder)}},
                "http": http,
            }
            folder.with_suffix(".yml").write_text(json.dumps(settings))
            return ["docker-registry", "serve", folder.with_suffix(".yml")]

        port = start_program(internet, command)
        internet.route(HOST, 443, port)
        trust = ssl.create_default_context(cafile=internet.authority.path)
        trust.check_hostname = False
        client = httpx2.Client(
            base_url=f"https://127.0.0.1:{port}/v2", verify=trust, trust_env=False, timeout=120
        )
        self._http = internet.enter_context(client)

    def _blob(self, name, kind, data):
        place = self._http.post(f"/{name}/blobs/uploads/").headers["Location"]
        self._http.put(f"{place}&digest={_digest(data)}", content=data).raise_for_status()
        return {"mediaType": kind, "digest": _digest(data), "size": len(data)}

    def _manifest(self, name, config, content):
        kind = "application/vnd.oci.image.manifest.v1+json"
        manifest = {"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [content]}
        self._http.put(
            f"/{name}/manifests/1", json=manifest, headers={"Content-Type": kind}
        ).raise_for_status()
        return f"{HOST}/{name}:1"

    def push_image(self, name, tar, **settings):
        kind = "application/vnd.oci.image"
        config = self._blob(name, f"{kind}.config.v1+json", image_config(tar, **settings))
        return self._manifest(
            name, config, self._blob(name, f"{kind}.layer.v1.tar+gzip", gzip.compress(tar, 1))
        )

    def push_feature(self, name, script, **metadata):
        about = json.dumps({"id": name, "version": "1.0.0"} | metadata).encode()
        tar, name = (
            tar_of({"./devcontainer-feature.json": about, "./install.sh": script.encode()}),
            f"features/{name}",
        )
        content = self._blob(name, "application/vnd.devcontainers.layer.v1+tar", tar)
        return self._manifest(name, self._blob(name, "application/vnd.devcontainers", b"{}"), content)

    def lock_of(self, feature):
        """A devcontainer-lock.json that pins it as it is now."""
        name = feature.removesuffix(":1")
        accept = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
        digest = _digest(self._http.get(f"{name.removeprefix(HOST)}/manifests/1", headers=accept).content)
        pin = {"version": "1.0.0", "resolved": f"{name}@{digest}", "integrity": digest}
        return {"features": {feature: pin}}
