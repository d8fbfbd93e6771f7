"""The Node that agents bring, and trying an update on it."""

import json

import pytest

from sbx.agents import install
from tests.support.agents import own_profile

# A native module that says which Node's headers it was compiled against.
NATIVE = """
command = ["tool"]

[install]
version = "1.0"
node = true
script = '''
test "$(npm config get globalconfig)" = "$(PATH=/usr/bin npm config get globalconfig)"
echo '{"targets": [{"target_name": "abi", "sources": ["abi.c"]}]}' >binding.gyp
cat >abi.c <<END
#include <node_api.h>
#include <node_version.h>
NAPI_MODULE_INIT() { napi_create_int32(env, NODE_MAJOR_VERSION, &exports); return exports; }
END
echo '{"name": "tool"}' >package.json
npm install --no-audit
mkdir bin
cat >bin/tool <<END
#!/usr/bin/env node
const theirs = require("child_process").execSync("node --version").toString().trim();
console.log(JSON.stringify([process.version, require("../build/Release/abi.node"), theirs]));
END
'''
"""
UPDATED = """
command = ["tool"]

[install]
version = "1.0"
script = '''
mkdir bin
echo '#!/usr/bin/env node' >bin/tool
case $VERSION in
    2.0) echo 'require("./missing");' >>bin/tool ;;
    3.0) echo '{"engines": {"node": ">=99"}}' >package.json ;;
esac
'''
"""


def test_an_agent_and_its_native_module_get_its_node_and_the_project_keeps_its_own(sbx):
    with own_profile(sbx, NATIVE) as name:
        seen = json.loads(sbx("run", name).stdout)
        assert seen == [
            f"v{install.NODE_VERSION}",
            int(install.NODE_VERSION.split(".")[0]),
            sbx.sh("/usr/bin/node --version"),
        ]
        assert json.loads(sbx.sh("tool")) == seen


@pytest.mark.parametrize(("version", "cause"), [("2.0", "Cannot find module"), ("3.0", "needs Node >=99")])
def test_a_version_that_installs_but_cannot_run_is_not_pinned(sbx, version, cause):
    with own_profile(sbx, UPDATED) as name:
        done = sbx("profile", "update", name, "--to", version, check=False)
        assert done.returncode == 1 and "is not pinned" in done.stderr and cause in done.stderr
        assert sbx.json("profile", "show", name)["version"] == "1.0" and sbx.json("ls") == []
