"""Settings that give placeholders to git and npm, which read no token from a variable. No I/O."""

from collections.abc import Iterable

from sbx.policy.engine import Policy
from sbx.policy.rules import ANY_PORT
from sbx.secrets.grants import SecretGrant

_GIT_HOSTS = ("github.com", "gitlab.com", "bitbucket.org", "codeberg.org")


def git_settings(grants: Iterable[SecretGrant]) -> str:
    return "".join(
        f'[credential "https://{host.removesuffix(":443").replace("**.", "*.")}"]\n'
        f'\thelper = "!f() {{ echo username={secret.binding.git_user}; echo password={placeholder}; }}; f"\n'
        for secret, placeholder, _ in grants
        if secret.binding.git_user
        for host in secret.binding.hosts
    )


def git_rewrites(grants: Iterable[SecretGrant], policy: Policy) -> str:
    """Sends ssh remotes over HTTPS, since the guest has no ssh key. A rule for port 22 shows that it has."""
    own = [
        host.removesuffix(":443")
        for each in grants
        if each.secret.binding.git_user
        for host in each.secret.binding.hosts
    ]
    by_ssh = {rule.host for rule in policy.rules if rule.opens and rule.port in (22, ANY_PORT)}
    return "".join(
        f'[url "https://{host}/"]\n\tinsteadOf = git@{host}:\n\tinsteadOf = ssh://git@{host}/\n'
        for host in dict.fromkeys((*_GIT_HOSTS, *own))
        if host not in by_ssh and not {"*", ":"} & set(host)
    )


def npm_lines(grants: Iterable[SecretGrant]) -> list[str]:
    return [
        f"//{host.removesuffix(':443')}/:_authToken={placeholder}"
        for secret, placeholder, _ in grants
        if secret.binding.registry == "npm"
        for host in secret.binding.hosts
    ]
