"""A stand-in for GitHub's API, good enough for `gh pr list` and `gh pr create`."""

import json

from tests.support.upstream import Reply

SHOP = "R_kgDOshop"


def api(request):
    if request.path != "/graphql":
        return Reply(404)
    asked = request.json()
    repository = {
        "id": SHOP,
        "name": "shop",
        "owner": {"login": "acme"},
        "defaultBranchRef": {"name": "main"},
        "viewerPermission": "WRITE",
        "pullRequests": {"totalCount": 1, "nodes": [{"number": 7, "title": "Add a cart", "state": "OPEN"}]},
    }
    if "createPullRequest" in asked["query"]:
        data = {
            "createPullRequest": {"pullRequest": {"id": "PR_8", "url": "https://github.com/acme/shop/pull/8"}}
        }
    else:
        data = {"repository": None if "missing" in json.dumps(asked.get("variables")) else repository}
    return Reply(headers={"Content-Type": "application/json"}, body=json.dumps({"data": data}).encode())
