"""What the released manual shows is still accepted, unless CHANGELOG.md gives the step. Nothing is run."""

import ast
import contextlib
import inspect
import re
import shlex
import typing

import pytest
import typer

import sbx
from sbx.base.errors import UsageError
from sbx.cli import commands
from tests.support import releases
from tests.support.cli import REPOSITORY

# Each is excused only while CHANGELOG.md names it.
CHANGED = ["sbx sync"]
# The class of each variable that the page on Python uses.
VARIABLES = {
    "client": "Client",
    "box": "Sandbox",
    "files": "Files",
    "command": "RunningCommand",
    "trial": "Trial",
}
# The keywords that it names in sentences.
IN_PROSE = [
    ("box.fork", ["snapshot", "inherit_grants", "share_memory"]),
    ("box.pull", ["paths", "confirmed"]),
    ("box.remove", ["force", "purge"]),
    ("files.read", ["limit", "user"]),
    *((f"files.{each}", ["user"]) for each in ("write", "upload", "download")),
]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    releases.extract(releases.FILE_BY_FILE, folder, "README.md", "docs")
    return {path.name: path.read_text() for path in folder.rglob("*.md")}


def blocks_and_spans(page):
    fence = r"^ *```(\w*)\n(.*?)^ *```"
    prose = re.sub(fence, "", page, flags=re.DOTALL | re.MULTILINE)
    return re.findall(fence, page, re.DOTALL | re.MULTILINE), re.findall(r"`([^`]+)`", prose)


def command_lines(name, page):
    if name == "from-docker-sandboxes.md":
        page = re.sub(r"^\|[^|]*\|(?! the same)", "", page, flags=re.MULTILINE)  # Docker's own commands
    blocks, spans = blocks_and_spans(page)
    lines = [" ".join(span.split()) for span in spans]
    for kind, block in blocks:
        if kind == "console":
            lines += re.findall(r"^ *\$ (.*)", block, re.MULTILINE)
        elif kind != "python":
            lines += block.replace("\\\n", "").splitlines()
    for line in lines:
        # Some blocks explain a command after a gap.
        for part in re.split(r" && | \| ", re.split(r"  +", line.strip())[0]):
            if part.startswith("sbx "):
                yield part


@pytest.fixture
def refusal(folders, monkeypatch):
    """What the parser says against a line. Prose may leave out a word, or have a placeholder for it."""
    reached = []
    # Every command's function is called through this.
    monkeypatch.setattr(
        typer.Context.__base__, "invoke", lambda context, /, *_, **__: reached.append(context)
    )
    (folders.project / "rust.sbx-image").touch()
    root = commands.build()

    def refusal(line):
        words = shlex.split(re.sub(r"[\[\]]|\.\.\.", "", line), comments=True)[1:]
        try:
            root.main(words, prog_name="sbx", standalone_mode=False)
        except (typer.TyperException, UsageError) as error:
            said = error.message if isinstance(error, UsageError) else error.format_message()
            return None if re.search(r"^Missing |^Usage:|requires an argument|'[A-Z]+'", said) else said
        # `try` and `snapshot` would take the name of a command that they have lost for a task or a label.
        path = reached[-1].command_path.split()[1:]
        is_taken = len(path) == 2 and re.fullmatch("[a-z]+", "".join(words[1:2])) and words[1] != path[1]
        return f"it means {path}" if is_taken and words[1] != "before" else None

    return refusal


def test_its_commands_are_accepted(pages, refusal):
    changelog = (REPOSITORY / "CHANGELOG.md").read_text()
    excused = tuple(f"{each} " for each in CHANGED if f"`{each}`" in changelog)
    lines = {line for name, page in pages.items() for line in command_lines(name, page)}
    lines.remove("sbx policy --global")  # it stands for each of that group's commands
    assert len(lines) > 250
    refused = {line: refusal(line) for line in lines if not f"{line} ".startswith(excused)}
    assert {line: said for line, said in refused.items() if said} == {}


@pytest.mark.parametrize(
    "words", ["absent", "policy absent", "try absent", "ls --absent", "ls a b c", "run --git absent"]
)
def test_a_command_that_is_gone_would_be_noticed(refusal, words):
    assert refusal(f"sbx {words}")


def python_calls(page):
    """Each call in the examples, the tables and the prose, as its name and its keywords."""
    blocks, spans = blocks_and_spans(page)
    for code in [*spans, *(block for kind, block in blocks if kind == "python")]:
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(ast.parse(code)):
                if isinstance(node, ast.Call):
                    yield ast.unparse(node.func), [each.arg for each in node.keywords if each.arg]


def callees(name):
    """What the name may mean. Tables leave out the object after its first mention."""
    *owner, last = re.sub(r"\(.*\)", "", name).split(".")
    if last[0].isupper():
        return [getattr(sbx, last)]
    if owner and owner[-1] not in VARIABLES and not hasattr(sbx, owner[-1]):
        return None
    classes = [VARIABLES.get(owner[-1], owner[-1])] if owner else VARIABLES.values()
    return [getattr(getattr(sbx, each), last) for each in classes if hasattr(getattr(sbx, each), last)]


def keywords_of(function):
    found = set()
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.VAR_KEYWORD:
            (options,) = typing.get_args(each.annotation)
            found |= options.__annotations__.keys()
        else:
            found.add(each.name)
    return found


def test_its_python_calls_are_accepted(pages):
    calls = [each for name in ("python.md", "README.md") for each in python_calls(pages[name])]
    ours = [
        (name, set(words), found)
        for name, words in [*calls, *IN_PROSE]
        if (found := callees(name)) is not None
    ]
    assert len(ours) > 50
    refused = {name for name, words, found in ours if not any(words <= keywords_of(each) for each in found)}
    assert refused == {"print"}  # Python's own


def table(page, heading):
    """For each row, the names in each cell."""
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)[1].splitlines()
    return [[re.findall(r"`(\w+)[`=]", cell) for cell in row.split("|")[1:]] for row in rows]


def test_the_python_names_in_its_tables_exist(pages):
    def names(heading):
        return {name for first, *_ in table(pages["python.md"], heading) for name in first}

    assert {"mode", "publish"} < names("Option") <= keywords_of(sbx.Client.create)
    assert {"stdin", "limit"} < names("Argument") <= keywords_of(sbx.Sandbox.exec)
    assert {"status", "timed_out"} < names("Field") <= set(dir(sbx.ExecResult(0, b"", b"", "exit")))
    for classes, codes, *_ in table(pages["python.md"], "Class"):
        assert [getattr(sbx, each).code for each in classes] == codes != []
