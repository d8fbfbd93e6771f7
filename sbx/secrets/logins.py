"""Settings that give placeholders to git and npm, which read no token from a variable. No I/O."""

from collections.abc import Iterable

from sbx.secrets.grants import SecretGrant


def git_settings(grants: Iterable[SecretGrant]) -> str:
    return "".join(
        f'[credential "https://{host.removesuffix(":443").replace("**.", "*.")}"]\n'
        f'\thelper = "!f() {{ echo username={secret.binding.git_user}; echo password={placeholder}; }}; f"\n'
        for secret, placeholder, _ in grants
        if secret.binding.git_user
        for host in secret.binding.hosts
    )


def npm_lines(grants: Iterable[SecretGrant]) -> list[str]:
    return [
        f"//{host.removesuffix(':443')}/:_authToken={placeholder}"
        for secret, placeholder, _ in grants
        if secret.binding.registry == "npm"
        for host in secret.binding.hosts
    ]
