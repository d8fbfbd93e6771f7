"""Compose runs a real PostgreSQL with its data in the project, beside a hidden .env."""

import pytest

# The start is that of the official image. The programs are the guest's, so that no registry is needed.
COMPOSE = """
services:
  db:
    image: bare
    environment: [POSTGRES_PASSWORD]
    volumes: ["./pg:/data", "/usr:/usr:ro"]
    command:
      - sh
      - -ec
      - |
        chown 999:999 /data; chmod 700 /data
        export PATH=$$(echo /usr/lib/postgresql/*/bin):/usr/bin
        as="setpriv --reuid 999 --regid 999 --clear-groups"
        echo "$$POSTGRES_PASSWORD" >/tmp/password
        test -e /data/PG_VERSION || $$as initdb -D /data --no-sync --pwfile /tmp/password
        exec $$as postgres -D /data -k /tmp
    healthcheck: {test: "/usr/lib/postgresql/*/bin/pg_isready -h /tmp", interval: 2s, retries: 200}
"""
IMAGE = """mkdir -p /tmp/bare/etc; cd /tmp/bare; mkdir -m 1777 tmp; ln -s usr/bin usr/lib usr/lib64 .
printf 'root:x:0:0::/:\\npostgres:x:999:999::/:\\n' >etc/passwd; tar -c . | docker import - bare"""
SQL = "docker compose exec -T db sh -c '/usr/lib/postgresql/*/bin/psql -h /tmp -U postgres -qtAc \"%s\"'"


@pytest.mark.timeout(2400)
def test_its_data_survives_a_restart(sbx):
    sbx.init_repository()
    (sbx.project / "compose.yaml").write_text(COMPOSE)
    (sbx.project / ".env").write_text("POSTGRES_PASSWORD=hunter2\n")
    sbx("create", "--env-file", ".env")
    no_cluster = "cd /etc; mkdir postgresql-common; echo create_main_cluster=false >$_/createcluster.conf"
    install = "apt-get install -qy --no-install-recommends -o Dpkg::Options::=--force-confold postgresql"
    sbx.sh(f"{no_cluster}; apt-get update -q; DEBIAN_FRONTEND=noninteractive {install}; {IMAGE}", user="root")
    assert "POSTGRES_PASSWORD: sbx-placeholder-postgres-password" in sbx.sh("docker compose config")
    sbx.sh("docker compose up --wait; " + SQL % "create table t as select 42")
    sbx("restart")
    assert sbx.sh("docker compose up --wait; " + SQL % "table t") == "42"
    assert (sbx.project / ".env").read_text() == "POSTGRES_PASSWORD=hunter2\n"
    assert "private to another user" in str(sbx.json("inspect")["sync"])
