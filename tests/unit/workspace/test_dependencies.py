from sbx.config.settings import Settings
from sbx.sandbox.setup import Booted
from sbx.workspace import boot_settings
from sbx.workspace.record import Workspace


def found(bench, earlier=()):
    record = Workspace.of(bench.create("mount"))
    paths = boot_settings.find_dependencies(
        str(bench.project), record, [f"{bench.project}/{each}" for each in earlier]
    )
    return [path.removeprefix(f"{bench.project}/") for path in paths]


def test_folders_that_exist_and_those_that_a_tool_would_make(bench):
    bench.host(
        """mkdir -p web/node_modules/lib api my-env crates/part tests/fixtures/app docs/target
        touch pyproject.toml Cargo.toml {web/node_modules/lib,api,tests/fixtures/app}/package.json
        touch my-env/pyvenv.cfg crates/part/Cargo.toml api/requirements.txt"""
    )
    assert found(bench) == [".venv", "my-env", "target", "api/.venv", "api/node_modules", "web/node_modules"]


def test_a_folder_with_tracked_files_stays_shared(bench):
    bench.host("mkdir -p node_modules/lib; touch package.json uv.lock node_modules/lib/a.js; git add .")
    assert found(bench) == [".venv"]


def test_a_folder_stays_the_guests_while_its_parent_exists(bench):
    assert found(bench, ["target", "gone/target"]) == ["target"]


def test_a_folder_that_the_user_mounts_stays_shared(bench):
    bench.host("mkdir node_modules; touch package.json uv.lock")
    sandbox = bench.create("mount", mount=["node_modules:/opt/modules"])
    boot_settings.decide(sandbox, Settings())
    assert Booted.of(sandbox).dependencies == [f"{bench.project}/.venv"]
