import re
import shlex
from itertools import groupby

import pytest
import typer

from sbx.cli import commands
from tests.support.cli import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
WRITTEN = [page for page in PAGES if page.name not in ("commands.md", "settings.md")]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def root():
    return commands.build()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def inline_code(text):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", BLOCK.sub("", text))]


def command_lines(text):
    """The arguments of each sbx command in a page's shell blocks and inline code."""
    lines = inline_code(text)
    for language, block in BLOCK.findall(text):
        if language == "console":
            lines += re.findall(r"^(?:\$|hint:) (.*)", block, re.MULTILINE)
        elif language == "sh":
            lines += block.splitlines()
    # A comment can hold a second command, as in "# or: sbx stop".
    pieces = (piece for line in lines for piece in line.split(" # ") if re.search(r"\bsbx ", piece))
    for piece in pieces:
        for _, group in groupby(shlex.split(piece), lambda word: word in ("&&", "|")):
            words = [word.removeprefix("scripts/") for word in group]
            if "sbx" in words and words[0] != "kubectl":
                yield words[words.index("sbx") + 1 :]


def mistake(command, args):
    """What the CLI's parser has against these arguments. A sentence may leave out required ones."""
    args = args[: args.index("--")] if "--" in args else args
    context = typer.Context(command, **command.context_settings)
    children = getattr(command, "commands", {})
    if hasattr(command, "DEFAULT") and args and args[0] not in children:
        return mistake(children[command.DEFAULT], args)
    context.allow_interspersed_args = not children
    try:
        _, rest, _ = command.make_parser(context).parse_args(list(args))
    except typer.TyperException as error:
        return error.format_message()
    if rest and rest[0] in children:
        return mistake(children[rest[0]], rest[1:])
    return f"unexpected {rest[0]}" if rest else None


def flags(command):
    own = {flag for each in command.params for flag in each.opts + each.secondary_opts}
    return own.union(*map(flags, getattr(command, "commands", {}).values()))


def test_every_command_is_one_that_the_cli_accepts(root):
    found = [(page.name, args) for page in WRITTEN for args in command_lines(page.read_text())]
    assert len(found) > 200
    assert [(name, args, wrong) for name, args in found if (wrong := mistake(root, args))] == []


@pytest.mark.parametrize(
    "text",
    [
        "Run `sbx polish`.",
        "Run `sbx policy\nalow HOST`.",
        "Run `sbx --host box ls --all-of-them`.",
        "Run `sbx snapshot before --purge`.",
        "Run `sbx run claude codex`.",
        "```sh\ncd shop && A=1 sbx run --clown -- true\n```",
        "```sh\nsbx ls    # or: sbx list\n```",
        "```console\n$ sbx stop --gently\n```",
    ],
)
def test_a_wrong_command_would_be_noticed(root, text):
    assert any(mistake(root, args) for args in command_lines(text))


def test_every_flag_that_stands_alone_exists(root):
    of_git = {"--skip-worktree", "--assume-unchanged"}
    of_other_programs = {"--message", "--sandbox", "--container", "--no-kvm", "--as"}
    known = flags(root) | of_git | of_other_programs | {"--help"}
    named = [(page.name, code.split()[0]) for page in WRITTEN for code in inline_code(page.read_text())]
    assert [each for each in named if re.fullmatch(r"--\w[\w-]*", each[1]) and each[1] not in known] == []


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    index = PAGES[0].read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in index] == []


def test_the_written_pages_have_at_most_25000_words():
    assert sum(len(page.read_text().split()) for page in WRITTEN) <= 25_000


def test_the_security_page_names_tests_that_exist():
    tests = re.findall(r"`(test_\w+)`", (REPOSITORY / "docs/security.md").read_text())
    written = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    assert tests
    assert [name for name in tests if f"def {name}(" not in written] == []


def test_the_architecture_page_names_files_that_exist():
    files = re.findall(r"`(\w+/[\w/]+\.py)`", (REPOSITORY / "docs/architecture.md").read_text())
    assert files
    assert [name for name in files if not (REPOSITORY / "sbx" / name).exists()] == []
