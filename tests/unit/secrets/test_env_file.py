import pytest

from sbx.errors import SbxError
from sbx.secrets.env_file import for_guest


@pytest.mark.parametrize(
    "line",
    [
        "PORT=3000",
        "DEBUG=true",
        "NODE_ENV=development",
        "AUTH_ENABLED=False",
        "API_KEY=",
        "REGION=eu-west-1",
        "REDIS_URL=redis://cache:6379/0",
        "NEXTAUTH_URL=http://localhost:3000",
        'TITLE="My Shop"',
        "DB_PASSWORD=${PASSWORD}",
        "FROM=shop@example.test",
    ],
)
def test_a_plain_value_stays(line):
    assert for_guest(line, ".env", {}) == (f"{line}\n", [])


@pytest.mark.parametrize(
    "line",
    [
        "API_KEY=hunter",
        "db_pass=hunter",
        "X=sk-live-9fK2hunterQx81",
        "X=0a1b2c3d4e5fhunter",
        "# OLD_KEY=hunter",
        "URL=https://api.example.test/?code=hunter",
        "URL=https://hunter9X8y7Z@errors.example.test/1",
        "URL=mysql://me:hunter@db/shop",
        "URL=mysql://me:a@hunter@db/shop",
        "X=me:hunter@db",
        "PORT=1 # hunter",
        'X="-----BEGIN\nhunter\n"',
        "SLACK_WEBHOOK=https://chat.example.test/hunter",
        'X={"key":"hunter"}',
    ],
)
def test_what_may_be_secret_does_not(line):
    assert "hunter" not in for_guest(line, ".env", {})[0]


def test_a_password_and_its_url_still_agree_and_a_granted_key_works():
    text = "export DB_PASSWORD='pw'\r\n\r\nDB_URL=postgres://shop:pw@db:5432/shop\r\nOPENAI_API_KEY=real\r\n"
    copy, withheld = for_guest(text, ".env", {"OPENAI_API_KEY": "sk-placeholder"})
    assert copy.splitlines() == [
        "DB_PASSWORD=sbx-placeholder-db-password",
        "DB_URL=postgres://shop:sbx-placeholder-db-password@db:5432/shop",
        "OPENAI_API_KEY=sk-placeholder",
    ]
    assert withheld == ["DB_PASSWORD", "DB_URL"]


@pytest.mark.parametrize("value", ["hello there", "'hello there'", '"hello"', "'${OTHER}'", '""'])
def test_a_value_neither_gains_nor_loses_quotes(value):
    assert for_guest(f"\nGREETING={value} # a note\n", ".env", {}) == (f"GREETING={value}\n", [])


def test_a_bad_line_is_named_but_not_shown():
    with pytest.raises(SbxError, match=r"^line 2 of \.env is not NAME=VALUE$"):
        for_guest("A=1\nB='hunter\n", ".env", {})
