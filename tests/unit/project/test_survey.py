import json
import os
import re

import pytest

from sbx.project import file, trust
from tests.support.inline import cli


def init(folders, files, *args):
    for name, text in files.items():
        (folders.project / name).parent.mkdir(parents=True, exist_ok=True)
        (folders.project / name).write_text(text)
    cli("init", *args)
    return file.parse(file.read_text(folders.project), folders.project)


def test_an_empty_project_gets_a_file_whose_examples_are_all_valid(folders):
    assert init(folders, {}) == file.ProjectFile(workspace="sync")
    text = file.read_text(folders.project)
    assert len(text.splitlines()) < 25
    uncommented = file.parse(re.sub(r"^# (\w+ = )", r"\1", text, flags=re.MULTILINE), folders.project)
    assert (uncommented.agent, uncommented.publish, uncommented.secret) == ("claude", ["3000"], ["github"])
    assert trust.load(folders.project) is None


def test_tools_ports_and_agent_are_found(folders):
    found = init(
        folders,
        {
            "GEMINI.md": "",
            "package.json": '{"scripts": {"dev": "vite"}}',
            "package-lock.json": "",
            "go.mod": "",
            "compose.yaml": 'services:\n  db:\n    ports:\n      - "5433:5432"\n      - 80:80\n',
            "prod.tfvars": "",
        },
    )
    assert (found.agent, found.memory, found.hide) == ("gemini", 8 << 30, ["*.tfvars"])
    assert (found.packages, found.setup) == (
        ["golang-go"],
        ["npm ci", "go env -w GOTOOLCHAIN=auto", "go mod download"],
    )
    assert found.publish == ["5173", "5433"]


@pytest.mark.parametrize(
    ("files", "pinned", "packages"),
    [
        ({".nvmrc": "22", ".python-version": "3.12", "Cargo.toml": ""}, "node,python", ["cargo"]),
        ({"rust-toolchain.toml": "", "Cargo.toml": ""}, "rust", []),
        ({".tool-versions": "\ufeff# ours\r\n\r\ngolang 1.23.1\r\n", "go.mod": ""}, None, []),
        ({"mise.toml": '[tools]\n"go" = "1.23"\n', "go.mod": "", "Cargo.toml": ""}, None, ["cargo"]),
        ({"mise.toml": '[tools]\ngoreleaser = "2"\n', "go.mod": ""}, None, ["golang-go"]),
    ],
)
def test_named_versions_are_installed_by_mise_in_place_of_debians(folders, files, pinned, packages):
    found = init(folders, files)
    assert (found.preset, found.packages) == (["packages", "toolchains"], packages)
    assert "mise install" in found.setup[:4]
    assert [each.split()[-1] for each in found.setup if "idiomatic" in each] == [pinned] * bool(pinned)


def test_a_devcontainer_brings_its_own_set_up_and_its_ports_are_up_for_review(folders):
    config = '\ufeff// ours\r\n{"forwardPorts": [3000, "db:5432", 80, "x\\nmount"],}'
    found = init(folders, {".devcontainer.json": config, "package.json": "{}", ".nvmrc": "22"})
    assert (found.devcontainer, found.publish, found.setup, found.preset) == (True, ["3000", "5432"], [], [])


@pytest.mark.parametrize(
    ("files", "ports"),
    [
        (
            {"compose.override.yml": "services: {web: {ports: !override ['8080:80', 9000, '5353:53/udp']}}"},
            [8080],
        ),
        (
            {"compose.yml": "services: {a: {ports: [{target: 80, published: 8081}, '[::1]:2222:22']}}"},
            [2222, 8081],
        ),
        (
            {"compose.yml": "services: {a: {ports: ['${PORT:-8000}:80', '7000-7001:70-71', '$X:80']}}"},
            [7000, 7001, 8000],
        ),
        (
            {"docker-compose.yml": "x: &x {ports: ['4000:1']}\nservices: {a: {<<: *x, user: '1000:1000'}}"},
            [4000],
        ),
        (
            {
                "compose.yml": "include: [db/c.yml, compose.yml]",
                "db/c.yml": "services: {a: {ports: ['5432:1']}}",
            },
            [5432],
        ),
        ({".devcontainer.json": '{"appPort": 3000}'}, [3000]),
        ({".devcontainer.json": '{"appPort": ["127.0.0.1:8000:8010", 4000]}'}, [4000, 8010]),
        ({"apps/web/package.json": '{"dependencies": {"next": "15"}}', "api/manage.py": ""}, [3000, 8000]),
    ],
)
def test_ports_are_offered_wherever_they_are_written(folders, files, ports):
    assert init(folders, files).publish == list(map(str, ports))


@pytest.mark.parametrize(
    ("script", "config", "ports"),
    [
        ("vitest --coverage", "", []),
        ("tsc && vite build && rimraf node_modules/.vite", "", []),
        ("vite --mode test build", "{server: {port: 4000}}", []),
        ("cross-env A=1 vite dev --host", "", ["5173"]),
        ('concurrently "tsc -w" "vite --port=3001"', "{server: {port: 4000}}", ["3001"]),
        ("vite", "{server: {\n// port: 2000,\nhmr: {port: 2001}, port: Number(env.PORT) || 4000}}", ["4000"]),
        ("vite", "{server: {open: true}, preview: {port: 4000}}", ["5173"]),
        ("vite -c other.js", "{server: {port: 4000}}", ["5173"]),
    ],
)
def test_vites_port_is_offered_only_where_a_script_serves_with_it(folders, script, config, ports):
    manifest = json.dumps({"scripts": {"a": script}, "devDependencies": {"vite": "7"}})
    assert init(folders, {"package.json": manifest, "vite.config.ts": config}).publish == ports


def test_a_port_in_the_dev_script_replaces_the_usual_one(folders):
    manifest = json.dumps({"scripts": {"dev": "next dev --port 4002"}, "dependencies": {"next": "15"}})
    assert init(folders, {"package.json": manifest, "artisan": ""}).publish == ["4002", "8000"]


@pytest.mark.parametrize(
    "text", ["", "7", "[" * 50_000, "\0", '{"services": [1], "workspaces": 1, "appPort": {}}'], ids=len
)
def test_damaged_files_are_passed_over(folders, text):
    files = dict.fromkeys(["package.json", "pnpm-workspace.yaml", "pyproject.toml", "compose.yml"], text)
    assert init(folders, files | {"a/package.json": text, "a/yarn.lock": text}).publish == []
    assert init(folders, {".devcontainer.json": text}, "--force").publish == []


def test_a_command_that_would_replace_the_host_s_folder_is_only_suggested(folders):
    (folders.project / "node_modules").mkdir()
    assert init(folders, {"package.json": "{}"}).setup == ["npm install --no-package-lock"]
    (folders.project / "sbx.toml").unlink()
    folders.configure("[files]\nown_dependencies = false\n")
    assert init(folders, {"package.json": "{}"}).setup == []
    assert "would replace your node_modules" in file.read_text(folders.project)


def test_pipes_are_not_read_and_a_link_is_replaced_not_followed(folders):
    os.mkfifo(folders.project / "package.json")
    (folders.project / "sbx.toml").symlink_to(folders.home / "victim")
    assert "already exists" in cli("init", status=1).err
    assert init(folders, {}, "codex", "--force").agent == "codex"
    assert not (folders.home / "victim").exists()


@pytest.mark.parametrize("agent", ["cluade", 'x"\nmount="/'])
def test_an_unknown_agent_writes_nothing(folders, agent):
    assert cli("init", agent, status=None).status != 0
    assert list(folders.project.iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "  \n"])
def test_what_a_worktreeinclude_lists_is_offered(folders, encoding, end):
    lines = ["fixtures/*", "# a comment", "", "!fixtures/big", ".env", "./models", "CLAUDE.local.md"]
    (folders.project / ".worktreeinclude").write_bytes(end.join(lines).encode(encoding))
    assert init(folders, {}).include == ["fixtures/*", "!fixtures/big", "/models", "CLAUDE.local.md"]


def test_nothing_that_may_be_a_secret_is_offered(folders):
    (folders.project / "infra").mkdir()
    (folders.project / "infra/prod.tfstate").touch()
    lines = """.env* **/.env.local *.pem *.tfstate *.tfvars .dev.vars config/secrets.yml .aws/ infra/
        * .* *.json .claude/settings.local.json db.sqlite3 id_ed25519 .npmrc certs/ node_modules/
        .mcp.json !.env.test"""
    (folders.project / ".worktreeinclude").write_text("\n".join(lines.split()))
    assert "Left out of `include`" in cli("init").err
    assert file.parse(file.read_text(folders.project), folders.project).include == []


@pytest.mark.parametrize("kind", ["link", "pipe", "huge", "outside", "binary"])
def test_a_worktreeinclude_that_cannot_be_used_is_passed_over(folders, kind):
    path = folders.project / ".worktreeinclude"
    (folders.home / "other").write_text("dist/\n")
    {
        "link": lambda: path.symlink_to(folders.home / "other"),
        "pipe": lambda: os.mkfifo(path),
        "huge": lambda: path.write_text("dist/\n" * 10_000),
        "outside": lambda: path.write_text("dist/\n../up\n"),
        "binary": lambda: path.write_bytes(b"dist/\n\xff\0"),
    }[kind]()
    assert ".worktreeinclude is passed over" in cli("init").err
    assert file.parse(file.read_text(folders.project), folders.project).include == []
