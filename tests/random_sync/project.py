"""The project that each seed starts from, and the names in it."""

import subprocess

from tests.support.cli import environment

# Few, so that the two sides often meet at one.
FOLDERS = ["a", "b", "c", "a/d"]
FILES = ["top", "a/x", "a/y", "b/x", "c/x", "a/d/x", "b/odd näme"]
# Folders that stay on their side whatever git says.
OWN_FOLDERS = ["node_modules", ".venv", "__pycache__", "wt-host", "wt-guest"]
SECRET_NAMES = [".env", "*.key"]
# All that a rule ever ignores on the host.
EVER_IGNORED = [*SECRET_NAMES, "*.tfstate", "*.secret", "*.tmp"]
# The host's secrets from the start. Only `vault` has an anchored rule, and the host never moves it.
PLANTED = [".env", "deploy.key", "vault/prod.tfstate", "vault/private/db.secret", "node_modules/x"]
REPOSITORIES = ["", "sub", "nested-host", "nested-guest"]
# Words are numbered from here on. The template has the lower numbers.
FIRST_NUMBER = 100

_SCRIPT = f"""
git init -q -b main --template= plain; cd plain
git config user.name User; git config user.email user@example.test
mkdir -p a/d b vault
printf '%s\\n' .env '*.tfstate' /vault/private/ >.gitignore
n=0; word() {{ n=$((n + 1)); echo "$1-$n;" >"$2"; }}
for path in top a/x a/y vault/notes; do word host $path; done
git add .; git commit -qm First
for path in b/x a/d/x; do word host $path; done
git add .; git commit -qm Second
git switch -qc one; word host a/x; git commit -qam Third; git switch -q main; git branch two
word SECRET stashed.tfstate; git stash -qa
git gc -q; mkdir vault/private node_modules
word host a/y; word host b/untracked
for path in {" ".join(PLANTED)} a/id.key; do word SECRET $path; done

cp -a . ../with-submodule; cd ../with-submodule
git init -q -b main --template= sub; word host sub/x; git -C sub add x
git -C sub -c user.name=User -c user.email=user@example.test commit -qm First
git submodule -q add ./sub sub; git submodule -q absorbgitdirs; git commit -qm Submodule
"""


def make_templates(top):
    """The folders to copy."""
    env = environment(top, top)
    done = subprocess.run(["bash", "-ec", _SCRIPT], cwd=top, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [top / "plain", top / "with-submodule"]
