"""The sbx.toml that a sandbox follows, kept so that a later `sbx trust` can take its grants back."""

from typing import Any, ClassVar

from sbx.state.files import SandboxDocument
from sbx.state.sandbox import SandboxRecord


class Applied(SandboxDocument):
    NAME: ClassVar[str] = "project.json"

    text: str = ""
    # The file's values that the sandbox could not take over.
    unmet: dict[str, Any] = {}
    # The restrictions that it took from an untrusted file, in words.
    restrictions: list[str] = []

    def is_only(self, text: str) -> bool:
        """Whether trusting this text would change nothing."""
        return self.text == text and not self.restrictions


def follows_a_file(sandbox: SandboxRecord) -> bool:
    """Also while the project has none. Only sandboxes that were made without defaults never do."""
    return Applied.file(sandbox).exists()
