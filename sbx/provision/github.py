"""The rules that let a sandbox open pull requests on one GitHub repository."""

import re

import httpx2
from msgspec.structs import replace

from sbx.config.settings import load_settings
from sbx.errors import SbxError, UsageError
from sbx.policy.names import authority
from sbx.policy.rules import RuleSpec, parse_target
from sbx.secrets import store
from sbx.uplink.transports import Transport

_QUERY = "query($owner: String!, $name: String!) { repository(owner: $owner, name: $name) { id } }"


def pull_request_rules(spec: RuleSpec) -> list[RuleSpec]:
    """`spec.host` is the repository. If `spec` allows pushes to it, it is among the rules."""
    host, port, path = parse_target(spec.host)
    named = re.fullmatch(r"/([\w-]+)/(\.?[\w-][\w.-]*?)(?:\.git)?/?", path, re.ASCII)
    if not named or "*" in host:
        raise UsageError("--pull-requests needs one repository", "write it like github.com/acme/shop")
    shared = RuleSpec(host="", ask=spec.ask, program=spec.program, allow_private_ip=spec.allow_private_ip)
    if replace(spec, host="", git_push=[], git_delete=False) != shared:
        raise UsageError(
            "--pull-requests already says which requests match",
            "it goes only with --git-push, --ask, --program, --allow-private-ip and --for",
        )
    # GitHub Enterprise Server has its API below the web site.
    api, rest, graphql = (
        ("api.github.com", "", "/graphql") if host == "github.com" else (host, "/api/v3", "/api/graphql")
    )
    owner, name = named.groups()
    node = _node_id(api, port or 443, graphql, owner, name)
    shared = replace(shared, host=authority(api, port))
    return [
        *([spec] if spec.git_push else []),
        replace(shared, path=[graphql], graphql=[f"mutation:createPullRequest:input.repositoryId={node}"]),
        replace(shared, method=["POST"], path=[f"{rest}/repos/{owner}/{name}/pulls"]),
    ]


def _node_id(host: str, port: int, path: str, owner: str, name: str) -> str:
    """GraphQL names a repository only by this. The API answers nobody who has no token."""
    usable = [
        each for each in store.stored().values() if each.binding.covers(host, port) and each.binding.git_user
    ]
    if not usable:
        flags = "github" if host == "api.github.com" else f"NAME --host {host} --git-user x-access-token"
        raise SbxError(f"looking up {owner}/{name} needs a secret for {host}", f"sbx secret set {flags}")
    secret = usable[0]
    try:
        with httpx2.Client(transport=Transport(load_settings().network), timeout=30) as client:
            answer = client.post(
                f"https://{authority(host, port)}{path}",
                json={"query": _QUERY, "variables": {"owner": owner, "name": name}},
                headers={"authorization": f"Bearer {store.read(secret)}"},
            )
        return str(answer.json()["data"]["repository"]["id"])
    except httpx2.TransportError as error:
        raise SbxError(f"{host} cannot be reached: {error}", "`sbx doctor` checks the network") from None
    except (ValueError, KeyError, TypeError):
        raise SbxError(
            f"{host} shows no repository {owner}/{name} (status {answer.status_code})",
            f'check the name, and that secret "{secret.name}" may read it',
        ) from None
