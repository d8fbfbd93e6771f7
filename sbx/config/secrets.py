"""The [secrets] table of the user's settings."""

from typing import Literal

from sbx.config.reader import Section


class SecretSettings(Section):
    # Unset: the keyring where one runs, else the file.
    backend: Literal["keyring", "file"] | None = None
