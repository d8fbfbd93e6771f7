"""A sandbox's stored package registries, and the read-only rules that allow them."""

from pathlib import Path
from urllib.parse import urlsplit

from sbx.policy.names import split_authority
from sbx.policy.rules import WEB_PORTS, Rule
from sbx.policy.urlpaths import as_glob
from sbx.state.files import Document
from sbx.state.sandbox import SandboxRecord

_NPM_AUDITS = ("/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick")


class Registries(Document):
    # By client. They hold no credentials.
    urls: dict[str, list[str]] = {}
    # What the guest needs in order to use the same places.
    environment: dict[str, str] = {}
    files: dict[str, str] = {}
    warnings: list[str] = []
    # The guest's Debian release, which stays the same when sbx moves on to a later one.
    suite: str = ""

    def rules(self, source: str) -> list[Rule]:
        """Whole hosts, since an index and its files seldom share a path."""
        rules = []
        for client, urls in self.urls.items():
            for url in map(urlsplit, urls):
                host, port = split_authority(url.netloc, 443)
                base = as_glob(url.path.rstrip("/"))
                acts: list[tuple[tuple[str, ...], tuple[str, ...]]] = [(("GET", "HEAD"), ())]
                if client == "npm":
                    acts.append((("POST",), tuple(base + each for each in _NPM_AUDITS)))
                if client == "go" and "." in base:  # or it would be read as the host of a module
                    acts.append((("GET", "HEAD"), (f"{base}/**",)))
                rules += [
                    Rule(
                        effect="allow",
                        host=str(host),
                        port=None if port in WEB_PORTS else port,
                        methods=methods,
                        paths=paths,
                        private=True,
                        registry=True,
                        source=source,
                    )
                    for methods, paths in acts
                ]
        return list(dict.fromkeys(rules))


def registries_path(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "package-hosts.json"
