"""Agents of the user's own."""

import contextlib
import secrets

from tests.support.cli import CACHE


@contextlib.contextmanager
def own_profile(sbx, text):
    """Yields its name, which is new each time, so that nothing is found in the cache that test runs share."""
    name = f"tool-{secrets.token_hex(4)}"
    (sbx.config_dir / "agents").mkdir(exist_ok=True)
    (sbx.config_dir / "agents" / f"{name}.toml").write_text(text)
    try:
        yield name
    finally:
        for path in (CACHE / "sbx" / "layers").glob(f"*{name}-*"):
            path.unlink()
