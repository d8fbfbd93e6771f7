"""The [secrets] table of the user's settings."""

from sbx.config.reader import Section


class SecretSettings(Section):
    backend: str | None = None
