"""What `sbx init` writes for a project that names its versions. A stand-in serves Node's downloads."""

import gzip
import hashlib
import json

from tests.support import models
from tests.support.registry import tar_of
from tests.support.upstream import Internet, Reply

NAME = "node-v16.20.2-linux-x64"
SCRIPTS = {"node": b"#!/bin/sh\necho v16.20.2\n", "npm": b"#!/bin/sh\necho 8.19.4\n"}
NODE = gzip.compress(tar_of({f"{NAME}/bin/{name}": script for name, script in SCRIPTS.items()}))


def downloads(request):
    index = [{"version": "v16.20.2", "date": "2023-08-08", "files": ["linux-x64"]}]
    files = {
        "index.json": json.dumps(index).encode(),
        f"{NAME}.tar.gz": NODE,
        "SHASUMS256.txt": f"{hashlib.sha256(NODE).hexdigest()}  {NAME}.tar.gz\n".encode(),
    }
    name = request.path.rpartition("/")[2]
    return Reply(body=files[name]) if name in files else Reply(404)


def test_the_named_node_is_installed_and_an_agent_keeps_its_own(sbx):
    sbx.init_repository()
    (sbx.project / ".nvmrc").write_text("16\n")
    sbx("policy", "preset", "toolchains")
    learned = sbx.json("policy", "learn")["mise"]
    with Internet(sbx.top / "internet") as internet:
        for host in {each.partition("/")[0] for each in learned}:
            internet.serve(host, downloads)
        models.Gemini(internet)
        sbx.configure(internet.config())
        sbx("init")
        sbx("trust", "--yes")
        sbx("create")
        assert sbx.sh("node --version; bash -lc 'node --version'").split() == ["v16.20.2"] * 2
        version = sbx(
            "run", "gemini", "--", "--version", env={"GEMINI_API_KEY": "made-up-0123456789abcdef"}
        ).stdout
        assert version.strip() == sbx.json("inspect")["agents"][0]["version"]
