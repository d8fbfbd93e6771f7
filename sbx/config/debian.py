"""The [debian] table of the user's settings."""

from sbx.config.reader import BadValueError, Section


class DebianSettings(Section):
    # Unset: what this host's apt uses, or else Debian's own.
    mirror: str | None = None
    # Empty: no security updates.
    security_mirror: str | None = None

    def __post_init__(self) -> None:
        for key, url in (("mirror", self.mirror), ("security_mirror", self.security_mirror or None)):
            if url is not None and (
                not url.lower().startswith(("http://", "https://")) or len(url.split()) > 1
            ):
                raise BadValueError(
                    (key,), f"{key} is not an http:// or https:// URL", "give the folder that holds dists/"
                )
