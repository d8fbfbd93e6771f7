"""The settings in sbx.toml that can only take something from a sandbox, and so need no trust."""

from sbx.config.options import Options
from sbx.project.file import ProjectFile

# The default is sync, so an untrusted file cannot ask for a mount.
_MODES = ("mount", None, "sync", "clone", "none")


def of(contents: ProjectFile, given: Options) -> ProjectFile:
    """Those that are stricter than the `given` defaults."""
    lifetime = contents.max_lifetime
    shorter = lifetime and (not given.max_lifetime or lifetime < given.max_lifetime)
    return ProjectFile(
        workspace=contents.workspace
        if _MODES.index(contents.workspace) > _MODES.index(given.workspace)
        else None,
        git="ro" if contents.git == "ro" else None,
        hide=[glob for glob in contents.hide if not glob.strip().startswith("!")],
        deny=contents.deny,
        preset=["locked"] if contents.preset == ["locked"] else [],
        max_lifetime=lifetime if shorter else None,
    )


def is_all(contents: ProjectFile) -> bool:
    return of(contents, Options()) == contents
