import base64
import gzip
import hashlib
import io
import json

import pytest

from sbx.agents import fetch_npm
from tests.support.upstream import Reply, Server

CONTENTS = b"a tar file" * 100000
PACKED = gzip.compress(CONTENTS)
CHECKSUMS = {
    "integrity": "sha512-" + base64.b64encode(hashlib.sha512(PACKED).digest()).decode(),
    "shasum": hashlib.sha1(PACKED).hexdigest(),
}


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    server = Server(None, None)
    base = f"http://127.0.0.1:{server.port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fetch_npm, "NPMRC", tmp_path / "npmrc")
    fetch_npm.NPMRC.write_text(f"registry={base}/other/\n@scope:registry={base}/mirror/\n")

    def fetch(checksum, served=PACKED, version="1.0.0", pinned=""):
        listing = {
            "versions": {"1.0.0": {"dist": {"tarball": f"{base}/a.tgz", checksum: CHECKSUMS[checksum]}}}
        }
        files = {"/mirror/@scope%2ftool": json.dumps(listing).encode(), "/a.tgz": served}
        server.handler = lambda request: Reply(body=files[request.path])
        fetch_npm.fetch("@scope/tool", version, tar := io.BytesIO(), pinned)
        return tar.getvalue()

    yield fetch
    server.close()


@pytest.mark.parametrize("checksum", CHECKSUMS)
def test_only_what_the_registry_promised_is_accepted(fetch, checksum):
    assert fetch(checksum) == CONTENTS
    for served in (PACKED[:-20], gzip.compress(b"something else")):
        with pytest.raises(ValueError, match="does not match"):
            fetch(checksum, served)


def test_a_pinned_digest_counts_whatever_the_registry_promises(fetch):
    assert fetch("shasum", pinned=CHECKSUMS["integrity"]) == CONTENTS
    with pytest.raises(ValueError, match="does not match the pinned"):
        fetch("integrity", pinned="sha512-" + base64.b64encode(bytes(64)).decode())


def test_a_missing_version_is_named_as_the_cause(fetch):
    with pytest.raises(ValueError, match="no such version"):
        fetch("integrity", version="2.0.0")
