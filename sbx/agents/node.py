"""The Node that an agent brings in its layer. It is on no PATH, so the project keeps its own."""

import shlex

from sbx.config.settings import guest_arch

# Debian's is too old for many agents, and Node's makers publish to no package registry. These packages hold
# their release builds. Before changing a digest, compare bin/node with the release's. Node 25 and later need
# libatomic, which slim containers lack.
VERSION = "24.22.1"
_DIGESTS = {
    "x86-64": "ogMoFZRQLCX7VpzQAtfs7q0DVFa7D79LKhmttHZNGJrz0Yp5/LtU0MISM7gvThSo6AbVelac9uVu9Jfm1464ow==",
    "arm64": "1uD+Qvcu14ZJ6JVhsAiOeAiCQI0Nnu+y60VJnwhq8nGr+1l7XKFnNlZ42f619d+h5UzRQtO3pwpBEM2FYR/83Q==",
}

# In the installing guest, with the headers that native modules are compiled against.
UNPACKED = "/var/tmp/node"
# Debian's npm finds its own modules through a path that only Debian's Node has built in. Its node-gyp links
# native modules to that Node's library, which crashes in another Node, so an empty one takes its place.
USE = f"""\
echo '!<arch>' >{UNPACKED}/libnode.a
export PATH="{UNPACKED}/bin:$PATH" NODE_PATH=/usr/share/nodejs
export npm_config_nodedir={UNPACKED} LDFLAGS=-L{UNPACKED}"""

# In the layer.
PROGRAM = ".node/node"
_LAUNCHER = ".node/launch"
# The layer is also mounted in containers. One with musl cannot run this build, but may have its own.
_LAUNCH = """\
#!/bin/sh
if "${0%/*}/node" --version >/dev/null 2>&1; then exec "${0%/*}/node" "$@"; fi
if command -v node >/dev/null; then exec node "$@"; fi
echo "${1##*/} cannot run in this container: add node to it, or use an image with glibc and libstdc++" >&2
exit 127
"""


def package() -> tuple[str, str]:
    """As name@version, and its digest."""
    return f"node-linux-{guest_arch().npm}@{VERSION}", f"sha512-{_DIGESTS[guest_arch().name]}"


def keep_script(prefix: str, programs: list[str]) -> str:
    """Moves it into the layer, and names it in the first line of each program that is a Node script."""
    launcher = f"{prefix}/{_LAUNCHER}"
    edit = rf"1s,^#! *(\S*/env +(-S +)?)?(\S*/)?node(js)?(( .*)|\r?)$,#!\1{launcher}\6,"
    return f"""\
mkdir .node
mv {UNPACKED}/bin/node {UNPACKED}/LICENSE .node
printf %s {shlex.quote(_LAUNCH)} >{_LAUNCHER}
chmod +x {_LAUNCHER}
for program in {shlex.join(f"./{each}" for each in programs)}; do
    if cmp -sn 2 "$program" <(echo '#!'); then sed -Ei --follow-symlinks {shlex.quote(edit)} "$program"; fi
done"""
