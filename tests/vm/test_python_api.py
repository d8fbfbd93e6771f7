"""The Python API, with real sandboxes."""

import asyncio
import io
import random
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import sbx as api
from tests.support.cli import using, wait_for
from tests.support.machines import listed, processes_naming


@pytest.fixture(scope="module")
def box(module_sbx):
    with using(module_sbx), api.Client().create(remove=True) as made:
        yield made


def sh(box, script, **options):
    return box.exec(["bash", "-c", script], **options)


def is_running(box, marker):
    return box.exec(["pgrep", "-f", f"^sleep {marker}"]).ok


def test_a_command_gets_its_input_variables_folder_and_user(box):
    script = "cat; echo $WORD; pwd; id -un; echo trouble >&2; exit 3"
    result = sh(box, script, stdin="é\n", env={"WORD": "$(x) y"}, cwd="/etc", user="root")
    assert result == api.ExecResult(3, "é\n$(x) y\n/etc\nroot\n".encode(), b"trouble\n", "exit")
    assert sh(box, "pwd; id -un").text == "/workspace\nagent\n"


def test_a_timeout_ends_all_that_the_command_started(box):
    result = sh(box, "setsid sleep 701 & sleep 701 & echo begun; wait", timeout=5)
    assert (result.timed_out, result.status, result.text) == (True, 124, "begun\n")
    assert not is_running(box, 701)
    assert not sh(box, "exit 124", timeout=60).timed_out


def test_output_past_the_limit_ends_the_command(box):
    with pytest.raises(api.OutputLimitError) as raised:
        sh(box, "sleep 702 & yes", limit=1000)
    assert (raised.value.code, raised.value.output) == ("output_limit", b"y\n" * 500)
    wait_for(lambda: not is_running(box, 702))
    assert len(box.exec(["head", "-c", "1000", "/dev/zero"], limit=1000).stdout) == 1000


def test_output_is_streamed_while_the_command_runs(box):
    with box.stream(["sh", "-c", "echo one >&2; exec sleep 703"]) as command:
        assert command.read() == api.Output("stderr", b"one\n")
        command.send_signal(signal.SIGTERM)
        assert command.wait().status == 128 + signal.SIGTERM
    with box.stream(["sh", "-c", "echo two; exec sleep 703"]) as command:
        assert next(iter(command)).data == b"two\n"
    wait_for(lambda: not is_running(box, 703))


def test_many_threads_use_one_sandbox_at_once(box):
    # Each waits for the files of all the others.
    script = "touch /tmp/met-$0; until [ $(ls /tmp/met-* | wc -l) = 12 ]; do sleep 0.5; done; cat"

    def run(number):
        return box.exec(["sh", "-c", script, str(number)], stdin=f"{number} " * 50_000, timeout=300).text

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(run, range(12))) == [f"{number} " * 50_000 for number in range(12)]


def test_files_go_both_ways_and_fail_as_open_does(box, tmp_path):
    data = random.Random(1).randbytes(3 << 20)
    box.files.write("-new folder/$(x)\n", io.BytesIO(data))
    assert box.files.read("/workspace/-new folder/$(x)\n") == data
    box.files.download("-new folder", tmp_path / "copy")
    box.files.upload(tmp_path / "copy", "again")
    assert box.files.read("again/$(x)\n") == data
    with pytest.raises(FileNotFoundError):
        box.files.read("absent")
    with pytest.raises(PermissionError):
        box.files.write("/etc/note", b"")
    with pytest.raises(api.OutputLimitError):
        box.files.read("/dev/zero", limit=1 << 20)


def test_a_published_port_answers(box):
    with box.stream(["python3", "-um", "http.server", "8000"]) as server:
        server.read()
        port = box.publish(8000)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"http://127.0.0.1:{port.host_port}/").status == 200


def test_tasks_share_a_sandbox_and_a_cancelled_one_ends_its_command(box):
    async def main():
        shared = await api.AsyncClient().get(box.name)
        slow = asyncio.create_task(shared.exec(["sleep", "704"]))
        results = await asyncio.gather(*(shared.exec(["echo", str(number)]) for number in range(8)))
        assert [each.text for each in results] == [f"{number}\n" for number in range(8)]
        await shared.files.write("async.txt", "written")
        async with await shared.stream(["cat", "async.txt"]) as command:
            assert b"".join([piece.data async for piece in command]) == b"written"
        wait_for(lambda: is_running(box, 704))
        slow.cancel()
        with pytest.raises(asyncio.CancelledError):
            await slow

    asyncio.run(main())
    wait_for(lambda: not is_running(box, 704))


def test_a_clone_is_forked_restored_and_pulled_without_a_word_printed(sbx, capfd):
    sbx.init_repository()
    events = []
    with using(sbx):
        client = api.Client(on_event=events.append)
        with client.create(sbx.project, mode="clone", allow=["api.example.test"], remove=True) as box:
            box.files.write("note.txt", b"before")
            box.snapshot("early")
            one, two = box.fork(2)
            one.files.write("note.txt", b"one")
            box.files.write("note.txt", b"after")
            box.restore("early")
            assert [each.files.read("note.txt") for each in (box, one, two)] == [b"before", b"one", b"before"]
            assert "api.example.test" in sbx("policy", "ls", "-n", box.name).stdout
            with pytest.raises(api.UnsavedWorkError):
                two.remove()
            two.close()
            one.pull(apply=True)
            assert {each.name for each in client.list()} == {box.name, one.name}
        assert client.list() == []
        with pytest.raises(api.NotFoundError):
            one.exec(["true"])
    assert (sbx.project / "note.txt").read_text() == "one"
    assert events and capfd.readouterr() == ("", "")
    assert processes_naming(str(sbx.top)) == []


def test_a_temporary_sandbox_does_not_outlive_a_killed_program(sbx):
    program = "import sbx; box = sbx.Client().create(name='short', remove=True); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=sbx.env, **pipes) as owner:
        owner.stdout.readline()
        assert listed(sbx, "short")["state"] == "running"
        owner.kill()
    wait_for(lambda: processes_naming(str(sbx.top)) == [])
    sbx("prune")
    assert sbx.json("ls") == []
