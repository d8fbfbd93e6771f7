"""Prints the credentials or the region that AWS's own chain finds for a profile.

It is a process of its own, since a profile can run commands and wait for the network.
"""

import os
import sys


def main(profile: str, wanted: str) -> None:
    # The result must not depend on which shell happened to start the sandbox.
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE", "AWS_DEFAULT_PROFILE"):
        os.environ.pop(name, None)
    import botocore.session

    session = botocore.session.Session(profile=None if profile == "default" else profile)
    if wanted == "region":
        print(os.environ.get("AWS_REGION") or session.get_config_variable("region") or "none")
    else:
        found = session.get_credentials().get_frozen_credentials()
        print(found.access_key, found.secret_key, found.token or "")


if __name__ == "__main__":
    main(*sys.argv[1:])
