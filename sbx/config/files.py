"""The [files] table of the user's settings."""

from sbx.config.reader import Section


class FileSettings(Section):
    pass
