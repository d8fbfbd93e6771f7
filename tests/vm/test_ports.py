"""The ways into a guest: published ports, and the real ssh and scp."""

import http.client
import os
import socket
import subprocess

import pexpect
import pytest

from tests.support.cli import wait_for
from tests.support.machines import BASE_IMAGE


@pytest.fixture(scope="module")
def sbx(module_sbx):
    module_sbx("secret", "set", "pay", "--host", "pay.test", "--var", "PAY_KEY", input="made-up-value")
    module_sbx("create", "--workspace", "none", "--secret", "pay", "-p", "0:8000")
    module_sbx.sh("mkdir ~/www; echo from the guest > ~/www/index.html")
    (module_sbx.home / "ssh_config").write_text(module_sbx("ssh-config").stdout)
    return module_sbx


def host_ports(sbx):
    return {each["guest_port"]: each["host_port"] for each in sbx.json("port", "ls")}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def page(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", "/")
        return connection.getresponse().read().decode()
    except OSError:
        return None
    finally:
        connection.close()


def serve(sbx, address):
    sbx.sh(f"busybox httpd -p {address} -h ~/www </dev/null >/dev/null 2>&1")


def openssh(sbx, program, *args, **how):
    # Without the variables that sbx was run with, as an editor would start it.
    env = {key: sbx.env[key] for key in ("PATH", "HOME", "PYTHONPATH", "PYTHON_KEYRING_BACKEND")}
    command = [program, "-F", sbx.home / "ssh_config", *args]
    return subprocess.run(command, env=env, capture_output=True, timeout=600, **{"input": b""} | how)


def test_a_web_server_in_a_container_answers_on_the_published_port(sbx):
    sbx.sh(f"{BASE_IMAGE}docker run -d -p 8080:80 -v ~/www:/www base httpd -f -p 80 -h /www")
    sbx("port", "publish", "0:8080")
    assert wait_for(lambda: page(host_ports(sbx)[8080])) == "from the guest\n"


def test_a_server_on_the_guest_s_localhost_answers_on_the_host_s_loopback_alone(sbx):
    port = host_ports(sbx)[8000]
    assert page(port) is None
    serve(sbx, "127.0.0.1:8000")
    assert page(port) == "from the guest\n"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))

    taken = sbx("create", "-n", "second", "--workspace", "none", "-p", f"{port}:80", check=False)
    assert 'already in use on the host: sandbox "shop" publishes it' in taken.stderr
    assert [each["name"] for each in sbx.json("ls")] == ["shop"]


def test_ssh_runs_commands_with_the_environment_of_exec(sbx):
    done = openssh(
        sbx, "ssh", "shop.sbx", 'id -un; echo "$PAY_KEY"; cat; echo aside >&2; exit 7', input=b"\0\xff"
    )
    placeholder = sbx.sh("printenv PAY_KEY").encode()
    assert (done.returncode, done.stdout, done.stderr) == (7, b"agent\n%s\n\0\xff" % placeholder, b"aside\n")


def test_scp_copies_both_ways(sbx):
    data = os.urandom(3 << 20)
    (sbx.home / "there").write_bytes(data)
    assert openssh(sbx, "scp", sbx.home / "there", "shop.sbx:copy").returncode == 0
    assert openssh(sbx, "scp", "shop.sbx:/home/agent/copy", sbx.home / "back").returncode == 0
    assert (sbx.home / "back").read_bytes() == data


def test_ssh_gives_a_terminal_and_forwards_ports_but_never_the_agent(sbx):
    serve(sbx, "127.0.0.1:8001")
    forwarded = openssh(sbx, "ssh", "-W", "localhost:8001", "shop.sbx", input=b"GET / HTTP/1.0\r\n\r\n")
    assert forwarded.stdout.endswith(b"from the guest\n")
    # Inside an agent of the test's own, and asking for it to be forwarded.
    command = ["ssh", "-F", str(sbx.home / "ssh_config"), "-A", "shop.sbx"]
    with pexpect.spawn("ssh-agent", command, env=sbx.env, timeout=300) as terminal:
        terminal.expect(r"agent@shop")
        terminal.sendline('echo "[$PWD ${SSH_AUTH_SOCK:-none} $(ss -Htln sport 22 | wc -l)]"; exit')
        terminal.expect_exact("[/workspace none 0]")
        terminal.expect(pexpect.EOF)


def test_sbx_ssh_keeps_the_clipboard_out_of_reach(sbx):
    script = r"printf '\e]52;c;aGk=\a\e[?25l\e[1m'; stty size; read line; echo got $line; exit 7"
    with sbx.terminal("ssh", "--", "-t", script, dimensions=(31, 97)) as terminal:
        terminal.expect_exact("\x1b[1m31 97")
        assert "]52;" not in terminal.before
        terminal.sendline("it")
        terminal.expect_exact("got it")
        assert "\x1b[?25h" in terminal.read()
    assert terminal.exitstatus == 7


def test_only_the_command_lines_forwards_work(sbx):
    serve(sbx, "127.0.0.1:8002")
    local, dynamic, shared, inherited = (free_port() for _ in range(4))
    config, control = sbx.home / "generous", f"ControlPath={sbx.home}/control"
    with socket.create_server(("127.0.0.1", 0)) as private:
        target = f"127.0.0.1:{private.getsockname()[1]}"
        config.write_text(
            f"{sbx('ssh-config').stdout}Host *\nRemoteForward 7001 {target}\n"
            f"LocalForward {inherited} localhost:8002\n"
        )
        asked = ["-L", f"{local}:localhost:8002", "-D", str(dynamic), "-R", f"7002:{target}"]
        script = "ss -Htln4 'sport >= 7001 and sport <= 7002' | grep -o ':700.' | xargs; cat"
        command = ["ssh", "-F", config, "-M", "-o", control, *asked, "shop.sbx", script]
        with subprocess.Popen(command, env=sbx.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as editor:
            assert editor.stdout.readline() == b":7002\n"
            assert (page(local), page(inherited)) == ("from the guest\n", None)
            socks = ["curl", "-s", "--noproxy", "", "-x", f"socks5h://127.0.0.1:{dynamic}", "localhost:8002"]
            assert subprocess.check_output(socks) == b"from the guest\n"
            # As Zed adds one, through the connection that it has.
            joining = ["-F", config, "-o", control, "-L", f"{shared}:localhost:8002", "shop.sbx", script]
            assert openssh(sbx, "ssh", *joining).stdout == b":7002\n"
            assert page(shared) == "from the guest\n"
    wait_for(lambda: page(local) is None)


@pytest.mark.slow
def test_ports_are_as_they_were_left_after_a_stop_and_ssh_wakes_the_sandbox(sbx):
    sbx("port", "publish", "0:9000", "0:9001")
    before = host_ports(sbx)
    sbx("port", "unpublish", "9000")
    sbx("stop")
    assert {each["state"] for each in sbx.json("port", "ls")} == {"sandbox is down"}

    assert openssh(sbx, "ssh", "shop.sbx", "hostname").stdout == b"shop\n"
    serve(sbx, "9001")
    assert page(before[9001]) == "from the guest\n" and host_ports(sbx)[8000] == before[8000]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", before[9000]))
