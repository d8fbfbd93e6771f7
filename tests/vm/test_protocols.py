"""Real clients in a guest, with no settings of their own, against real servers on loopback."""

import getpass
import io
import json
import os
import socket
import subprocess
import threading
import zipfile
from pathlib import Path

import pytest
import uv

from sbx.base import process
from tests.support.machines import supervisor_of
from tests.support.servers import git_backend, serve_grpc, serve_websocket, start_program
from tests.support.upstream import Internet, Reply

KEY = "made-up-key-5b1d7c90e3a24f68"
MEMORY_BOUND = 150 << 20


@pytest.fixture(scope="module")
def internet(module_sbx):
    with Internet(module_sbx.top / "internet") as made:
        yield made


@pytest.fixture(scope="module")
def box(module_sbx, internet):
    module_sbx.configure(internet.config())
    module_sbx("create", "--workspace", "none")
    return module_sbx


@pytest.fixture
def allow(box, internet):
    """Also makes the running sandbox learn of the servers that were started since."""

    def add(*words):
        box.configure(internet.config())
        box("policy", "allow", *words)

    return add


def test_the_guests_tools_trust_the_proxy(box, internet, allow):
    server = internet.serve("tools.example.test")
    allow("tools.example.test")
    box.sh("""
        url=https://tools.example.test
        curl -fsS $url/curl
        sudo curl -fsS $url/sudo
        env -i /usr/bin/wget -qO- $url/wget
        python3 -c "import urllib.request as r; r.urlopen('$url/python')"
        node -e "fetch('$url/node').then(r => r.text())"
        GH_TOKEN=none GH_ENTERPRISE_TOKEN=none gh api $url/go
        sudo /usr/lib/apt/apt-helper download-file $url/apt /tmp/from-apt
        npm ping --registry $url/npm --no-update-notifier
    """)
    expected = ["curl", "sudo", "wget", "python", "node", "go", "apt", "npm"]
    assert [each.path.split("/")[1] for each in server.requests] == expected


def test_udp_and_icmp_fail_at_once_and_a_denied_name_gets_a_made_up_address(box):
    address = box.sh("getent ahostsv4 stolen-data.denied.test").split()[0]
    assert address.startswith(("28.18.", "28.19."))
    udp = f"import socket as s; u = s.socket(type=2); u.connect(('{address}', 443)); u.send(b'x'); u.recv(1)"
    done = box.attempt(f'timeout 100 python3 -c "{udp}"')
    assert "PermissionError" in done.stderr or "ConnectionRefusedError" in done.stderr
    done = box.attempt(f"sudo ping -c 1 -W 100 {address}")
    assert any(words in done.stdout + done.stderr for words in ("Unreachable", "not permitted"))


def test_git_pushes_to_an_allowed_ref_and_not_to_main(box, internet, allow):
    box.init_repository()
    box.git("clone", "-q", "--bare", ".", bare := box.top / "shop.git")
    internet.serve("git.example.test", git_backend(box.top))
    api = internet.serve("api.git.example.test")
    allow("https://git.example.test/shop.git", "--git-push", "agent/*")
    allow("*.git.example.test")
    done = box.attempt("""
        git clone -q https://git.example.test/shop.git /tmp/shop; cd /tmp/shop
        git -c user.name=A -c user.email=a@example.test commit -q --allow-empty -m Work
        git push -q origin HEAD:refs/heads/agent/work
        curl -sS https://api.git.example.test/refs/heads/main
        curl -sS -X PATCH https://api.git.example.test/refs/heads/main
        git push origin HEAD:main
    """)
    assert "[remote rejected] HEAD -> main (not allowed by sbx)" in done.stderr
    assert "remote: hint:  sbx policy allow" in done.stderr
    listing = box.git("-C", bare, "for-each-ref", "--format=%(refname:short) %(subject)")
    assert listing.splitlines() == ["agent/work Work", "main Start"]
    assert [each.method for each in api.requests] == ["GET"]


@pytest.mark.slow
def test_docker_pushes_once_allowed_and_pulls_blobs_that_redirect(box, internet, allow):
    storage, settings = box.top / "registry", box.top / "registry.yml"
    certificate, key = map(str, internet.authority.issue("registry.example.test"))

    def registry(port):
        redirect = {"name": "redirect", "options": {"baseurl": "https://blobs.example.test"}}
        content = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(storage)}},
            "middleware": {"storage": [redirect]},
            "http": {"addr": f"127.0.0.1:{port}", "tls": {"certificate": certificate, "key": key}},
        }
        settings.write_text(json.dumps(content))
        return ["docker-registry", "serve", settings]

    internet.route("registry.example.test", 443, start_program(internet, registry))
    blobs = internet.serve(
        "blobs.example.test", lambda request: Reply(body=(storage / request.path[1:]).read_bytes())
    )
    allow("registry.example.test", "blobs.example.test", "--method", "GET,HEAD")
    image = "registry.example.test/tiny:1"
    done = box.attempt(f"tar -cC /usr bin/busybox | docker import - {image}; docker push {image}")
    assert done.returncode and "sbx policy allow registry.example.test" in done.stdout + done.stderr
    allow("registry.example.test")
    box.sh(f"docker push {image}; docker rmi {image}")
    blobs.requests.clear()
    assert box.sh(f"docker run --rm {image} /bin/busybox echo pulled") == "pulled"
    assert sum(each.method == "GET" for each in blobs.requests) >= 2


def package_index(request):
    name = "tiny-1.0-py3-none-any.whl"
    if not request.path.endswith(".whl"):
        return Reply(headers={"Content-Type": "text/html"}, body=f'<a href="/{name}">{name}</a>'.encode())
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "print('tiny works')")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    return Reply(body=wheel.getvalue())


@pytest.mark.slow
def test_pip_works_in_docker_build_and_the_image_keeps_no_ca(box, internet, allow):
    index = internet.serve("index.example.test", package_index)
    allow("index.example.test", "--method", "GET")
    fetch = "import tiny, urllib.request as r; r.urlopen('https://index.example.test/from-exec')"
    output = box.sh(f"""
        # Python and pip as Debian ships them, with a public root in place of the guest's own bundle.
        mkdir -p /tmp/base/etc/ssl/certs /tmp/base/tmp /tmp/app
        cp /usr/share/ca-certificates/mozilla/ISRG_Root_X1.crt /tmp/base/etc/ssl/certs/ca-certificates.crt
        ldd /usr/bin/python3 /usr/lib/python3.*/lib-dynload/_ssl*.so >/tmp/linked
        libraries=$(grep -o '/lib[^ :]* ' /tmp/linked | sort -u)
        tar -ch --exclude={{'config-3*',test,pydoc_data,unittest,'_test*','_codecs_*'}} \\
            /usr/bin/{{python3,busybox}} /usr/lib/python3.* $libraries \\
            /usr/lib/python3/dist-packages/pip -C /tmp/base etc tmp 2>/dev/null | docker import - base >&2
        cat >/tmp/app/Dockerfile <<'END'
FROM base
ENV PIP_BREAK_SYSTEM_PACKAGES=1
RUN ["python3", "-m", "pip", "install", "-i", "https://index.example.test/simple", "tiny"]
END
        docker build -t app /tmp/app >&2
        docker run -d --name app app busybox sleep 900 >&2
        docker exec app python3 -c "{fetch}"
        docker rm -f app >&2
    """)
    assert output == "tiny works"
    assert index.requests[-1].path == "/from-exec"
    marks = f"-e sbx-trust -e {box.sh('sed -n 3p /etc/sbx/trust/ca.pem')}"
    found = box.sh(f"docker save app | grep -aoF {marks} -e 'tiny works' | sort -u")
    assert found == "tiny works"


CLIENTS = """
import grpc, os
from websockets.sync.client import connect

login = "Bearer " + os.environ["STREAMS"]
headers = {"Authorization": login}
with connect("wss://socket.example.test", additional_headers=headers, open_timeout=120) as peer:
    print(peer.recv())
    peer.send("echo")
    print(peer.recv())
with grpc.secure_channel("grpc.example.test:443", grpc.ssl_channel_credentials()) as channel:
    chat = channel.stream_stream("/test.Echo/Chat")(iter([b"a", bytes(1 << 20)]))
    print([len(each) for each in chat], dict(chat.trailing_metadata()))
    failing = channel.unary_stream("/test.Echo/Fail")(b"", metadata=[("authorization", login)])
    print(next(failing).decode(), failing.code().name)
"""


@pytest.mark.slow
def test_grpc_and_websocket_clients_that_uv_installs(box, internet, allow):
    seen = serve_websocket(internet, "socket.example.test"), serve_grpc(internet, "grpc.example.test")
    allow("socket.example.test", "grpc.example.test")
    box("secret", "set", "streams", "--host", "socket.example.test,grpc.example.test", input=KEY)
    box("secret", "grant", "streams")
    box.sh("cat >/tmp/uv; chmod +x /tmp/uv", input=Path(uv.find_uv_bin()).read_bytes(), text=False)
    index = internet.serve("uv.example.test", package_index)
    allow("uv.example.test")
    box.sh("""
        /tmp/uv pip install --target /tmp/clients --default-index https://uv.example.test/simple tiny
        /tmp/uv pip install --target /tmp/clients grpcio websockets
    """)
    assert index.requests[-1].path.endswith(".whl")
    masked = "Bearer " + "*" * len(KEY)
    output = box.sh("PYTHONPATH=/tmp/clients python3 -", input=CLIENTS)
    assert output.splitlines() == [masked, "echo", "[1, 1048576] {'farewell': 'bye'}", f"{masked} NOT_FOUND"]
    assert seen == ([f"Bearer {KEY}"],) * 2


def test_ssh_is_told_the_rule_and_then_gets_through(box, internet, allow):
    host_key, authorized = box.top / "host-key", box.top / "authorized"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", host_key], check=True)
    authorized.write_text(box.sh("ssh-keygen -q -t ed25519 -N '' -f /tmp/key; cat /tmp/key.pub"))
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    settings = [f"AuthorizedKeysFile={authorized}", "ForceCommand=echo reached", "DisableForwarding=yes"]
    settings += ["StrictModes=no", "PidFile=none", "AuthenticationMethods=publickey"]
    sshd = [process.find_program("sshd"), "-De", "-f", "/dev/null", "-h", host_key]
    sshd += [f"-o{each}" for each in settings]
    port = start_program(internet, lambda port: [*sshd, f"-oListenAddress=127.0.0.1:{port}"])
    internet.route("ssh.example.test", 22, port)
    ssh = f"ssh -i /tmp/key -o StrictHostKeyChecking=no {getpass.getuser()}@ssh.example.test true"
    assert "sbx policy allow ssh.example.test:22" in box.attempt(ssh).stderr
    allow("ssh.example.test:22")
    assert box.sh(ssh).splitlines()[-1] == "reached"


CROWD = """
import socket, ssl

def get(host, path, port):
    peer = socket.create_connection((host, port))
    peer = context.wrap_socket(peer, server_hostname=host) if port == 443 else peer
    peer.sendall(f"GET {path} HTTP/1.1\\r\\nHost: {host}\\r\\nConnection: close\\r\\n\\r\\n".encode())
    return peer

def drain(peer):
    return sum(iter(lambda: peer.recv_into(buffer), 0))

context, buffer = ssl.create_default_context(), bytearray(1 << 20)
big = get("bulk.example.test", "/big", 80)
# Each has more on its way than any buffer holds, and none is read until all are open.
crowd = [get("bulk.example.test", "/some", 443) for _ in range(500)]
print(sum(peer.recv(12) == b"HTTP/1.1 200" for peer in crowd))
drain(get("bulk.example.test", "/all-open", 80))
for peer in crowd:
    peer.close()
print(drain(big) >> 20)
"""


@pytest.mark.slow
def test_a_2_gb_download_to_a_slow_reader_and_500_connections_stay_under_150_mb(box, internet, allow):
    block, sending, all_open = bytes(1 << 20), set(), []

    def blocks(count):
        sending.add(threading.current_thread())
        yield from [block] * count
        sending.discard(threading.current_thread())

    def handle(request):
        request.connection.request.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 128 * 1024)
        if request.path == "/all-open":
            all_open.append(len(sending))
            return Reply()
        return Reply(body=blocks(2048 if request.path == "/big" else 64))

    for tls in (True, False):
        internet.serve("bulk.example.test", handle, tls=tls)
    allow("bulk.example.test")
    supervisor = Path(f"/proc/{supervisor_of(box, 'shop').pid}")
    assert box.sh("python3 -", input=CROWD).split() == ["500", "2048"]
    assert all_open == [501]
    status = (supervisor / "status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
    print(f"the supervisor's peak: {peak >> 20} MB")
    assert peak < MEMORY_BOUND
