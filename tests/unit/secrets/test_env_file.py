import base64
import random
import re
import textwrap

import pytest

from sbx.base.errors import SbxError
from sbx.secrets import env_file


def for_guest(text, place, given):
    return env_file.for_guest(text, place, given, {})


@pytest.mark.parametrize(
    "line",
    [
        "PORT=3000",
        "DEBUG=true",
        "NODE_ENV=development",
        "AUTH_ENABLED=False",
        "API_KEY=",
        "DEBUG=",
        "REGION=eu-west-1",
        "REDIS_URL=redis://cache:6379/0",
        "NEXTAUTH_URL=http://localhost:3000",
        'TITLE="My Shop"',
        "DB_PASSWORD=${PASSWORD}",
        "FROM=shop@example.test",
        'MAIL_FROM_NAME="${APP_NAME}"',
        "SESSION_DRIVER=database",
        "SESSION_LIFETIME=120",
        "SESSION_PATH=/",
        "CACHE=$HOME/cache",
        "SESSION_DOMAIN=.shop.test",
        "SESSION_SAME_SITE=lax",
        "SESSION_COOKIE_SECURE=0",
        "SESSION_ENGINE=django.contrib.sessions.backends.cache",
        "REDIS_PASSWORD=null",
        "MAIL_PASSWORD=(null)",
        "JWT_EXPIRES_IN=7d",
        "JWT_ALGORITHM=HS256",
        "JWT_PRIVATE_KEY_PATH=./keys/private.pem",
        "ACCESS_TOKEN_EXPIRE_MINUTES=11520",
        "PASSWORD_MIN_LENGTH=8",
        "OPENAI_MAX_TOKENS=4096",
        "NEXTAUTH_SESSION_STRATEGY=jwt",
        "NEXTAUTH_URL=http://localhost:3000/api/auth",
        "NEXT_PUBLIC_CLERK_SIGN_IN_URL=/sign-in",
        "KEYCLOAK_REALM=shop",
        "APP_NAME=ExampleShop",
        "DATABASE_URL=postgresql://shop@localhost:5432/shop?schema=public&sslmode=disable",
        "DATABASE_URL=sqlite:///db.sqlite3",
        "SEED_LIKES_PER_USER=2",
        "JWT_ALGO=HS256",
        'PROJECT_NAME="Full Stack FastAPI Project"',
        r"ALLOWED_ORIGINS=http:\/\/localhost*",
        "NODE_OPTIONS=--max-old-space-size=4096 --enable-source-maps",
        "CITY=München",
        'COLOR="#ff0000"',
        'SITE_NAME="Bob\'s Bike Shop"',
        'MAIL_FROM="Shop <no-reply@shop.test>"',
        "ConnectionStrings__Cache=localhost",
        "spring.mail.host=",
        "DATABASE_URL=sqlite:///%kernel.project_dir%/data/database.sqlite",
        "JWT_PUBLIC_KEY=%kernel.project_dir%/config/jwt/public.pem",
        "U=https://example.test/a%20b",
        "MAILER_DSN=null://null",
        "MESSENGER_TRANSPORT_DSN=doctrine://default?auto_setup=0",
        "LOCK_DSN=flock",
        r"CORS_ALLOW_ORIGIN='^https?://(localhost|127\.0\.0\.1)(:[0-9]+)?$'",
        "AWS_S3_SIGNATURE_VERSION=s3v4",
        "JWT_ISSUER=https://shop.accounts.example.test",
        "PYTHONDONTWRITEBYTECODE=",
        'RESPONSEHEADERS={"X-Custom-Header":"custom value"}',
        "SSL_CERTKEY=/etc/ssl/private/gotify.key",
        "GOOGLE_APPLICATION_CREDENTIALS=./sa.json",
        "AUTH_PROVIDERS=github,credentials,saml,idp-initiated",
        "VITE_AUTH_TOKEN_NAME=authAccessToken",
        "U=postgres://a@db/app?sslrootcert=/certs/ca.pem",
        "GOTIFY_PASSSTRENGTH=10",
        "BYPASS_CACHE=1",
        'OPTS=a\nOPTS="${OPTS},b"',
        "U=jdbc:mysql://db:3306/app?useSSL=false&serverTimezone=UTC",
        "U=jdbc:h2:mem:testdb;DB_CLOSE_DELAY=-1",
        "U=redis://${REDIS_HOST:-redis}:6379/0",
        "U=postgres://app:${DB_PASSWORD}@db:${DB_PORT:-5432}/app",
        "DB_HOST=shop.c9akciq32.eu-west-1.rds.example.test",
        "MYSQL_ALLOW_EMPTY_PASSWORD=yes",
        "API_KEY_HEADER=X-API-Key",
        "CACHE_KEY_PREFIX=myapp_",
        "NEXT_PUBLIC_CLERK_PUBLISHABLE_KEY=pk_test_c2hvcC5leGFtcGxlLnRlc3Qk",
        "AUTH_PROVIDERS=github,credentials",
        "POSTGRES_HOST_AUTH_METHOD=trust",
        "POSTGRES_PASSWORD_FILE=/run/secrets/db",
        "AUTH_USER_MODEL=users.User",
        "MODEL=claude-3-5-sonnet-20241022",
        'CORS_ORIGINS=["http://localhost","http://localhost:5173"]',
        """CSP_DEFAULT_SRC="'self'\"""",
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
        "X=smtp://hunter9X8y7Z:hunter9X8y7Z@smtp.example.test:587",
        "X=redis://hunter9X8y7Z:@cache",
        "X=me%3Ahunter%40db",
        "X=postgres://a:b@db/app?options=password%3Dhunter",
        "SENTRY_DSN=https://hunter@errors.example.test/1",
        "MAILER_DSN=sendgrid://hunter@default",
        "X=Server=db;Password=a&hunter;Database=app",
        'X={"db":{"password":"hunter"}}',
        'X={"keys":{"a":"hunter"}}',
        'X={"url":"a://me:hunter@db"}',
        'X={"auth":"hunter"}',
        'X={"Authorization":"Bearer hunter"}',
        "X=amqp://a:b@r1/,amqp://a:hunter@r2/",
        "X=redis://hunter@cache",
        "X=${API_KEY:-hunter}",
        "X=postgres://app:${P:-hunter}@db/app",
        "X=redis:6379,password=a,hunter",
        "X=jdbc:oracle:thin:scott/a/hunter@db",
        "X=jdbc:snowflake://db/?token=hunter",
        "NEO4J_AUTH=neo4j/hunter",
        "X=Server=db;Password=a;hunter",
        "X=Server=db;Password='a;b=hunter'",
        "X=Server=db;Password=a;AccountKey=hunter",
        "X=host=db password=a hunter",
        "X=postgres://me:a@db/shop?sslpassword=hunter",
        "X=postgres://me:a/hunter@db/shop",
        "X=postgres://me:a@b/hunter@db/shop",
        "X=postgres://me:a@db/shop?x=hunter9X8y7Z",
        "NEXT_PUBLIC_STRIPE_PUBLISHABLE_KEY=sk_live_hunter",
        "CLICKUP_API_KEY=pk_live_hunter",
        "URL=https://hunter@example.test:8080/a@b",
        "PORT=1 # hunter",
        'X="-----BEGIN\nhunter\n"',
        "SLACK_WEBHOOK=https://chat.example.test/hunter",
        'X={"key":"hunter"}',
        "SESSION_SECRET=hunter",
        "SESSION_DRIVER=hunter",
        "PASSWORD_TYPE=hunter",
        "TOKEN_TTL=hunter",
        "SECRET_PATH=/hunter",
        "KEYCLOAK_PASSWORD=hunter",
        "AUTHORIZATION=hunter",
        "SIGNUP_CODE=hunter",
        "DB_PASSWORD='$hunter'",
        "X=a$hunter9X8y7Z",
        "DB_PASSWORD=${PASSWORD:-hunter}",
        "WEBHOOK_URL=http://localhost:3000/hunter",
        "URL=https://hunter@git.example.test",
        "URL=postgres://db/shop?schema=public&password=hunter",
        "URL=postgres://db/shop?schema=hunter9X8y7Z",
        "URL=https://example.test/?hunter",
    ],
)
def test_what_may_be_secret_does_not(line):
    assert "hunter" not in for_guest(line, ".env", {})[0]


def test_a_password_and_its_url_still_agree_and_a_granted_key_works():
    text = "export DB_PASSWORD='pw'\r\n\r\nDB_URL=postgres://shop:pw@db:5432/shop\r\nOPENAI_API_KEY=real\r\n"
    copy, withheld = for_guest(text, ".env", {"OPENAI_API_KEY": "sk-placeholder"})
    assert copy.splitlines() == [
        "export DB_PASSWORD=sbx-placeholder-db-password",
        "DB_URL=postgres://shop:sbx-placeholder-db-password@db:5432/shop",
        "OPENAI_API_KEY=sk-placeholder",
    ]
    assert withheld == ["DB_PASSWORD", "DB_URL"]


@pytest.mark.parametrize("value", ["hello there", "'hello there'", '"hello"', "'${OTHER}'", '""'])
def test_a_value_neither_gains_nor_loses_quotes(value):
    assert for_guest(f"\nGREETING={value} # a note\n", ".env", {}) == (f"GREETING={value}\n", [])


@pytest.mark.parametrize("line", ["DB_PASSWORD=120", "SESSION_SECRET=database", "PIN=0", "API_TOKENS=123456"])
def test_a_value_that_suits_a_setting_is_masked_under_a_secret_s_name(line):
    assert for_guest(line, ".env", {})[1] == [line.partition("=")[0]]


def test_a_url_keeps_its_options_and_a_reference_stays():
    text = (
        'PW=hunter\nDB_PASSWORD=$PW\nURL="mysql://shop:hunter@db/shop?serverVersion=8.0.32&charset=utf8mb4"\n'
    )
    assert for_guest(text, ".env", {})[0] == text.replace("hunter", "sbx-placeholder-pw")


@pytest.mark.parametrize("size", [16, 32])
def test_an_encoded_key_keeps_its_size(size):
    copy, _ = for_guest(f"APP_KEY=base64:{base64.b64encode(bytes(size)).decode()}", ".env", {})
    key = base64.b64decode(copy.strip().removeprefix("APP_KEY=base64:"), validate=True)
    assert len(key) == size and key.startswith(b"sbx-placeholder")


@pytest.mark.parametrize("size", range(46, 120))
def test_no_line_of_a_wrapped_key_gets_through(size):
    key = textwrap.fill(base64.b64encode(random.Random(size).randbytes(size)).decode(), 64)
    copy, withheld = for_guest(f"KEY={key}\nPORT=\nAPP_URL=\n", ".env", {})
    first, *others = copy.splitlines()
    assert (others, withheld) == (["PORT=", "APP_URL="], ["KEY"])
    assert first.startswith(
        ("KEY=sbx-placeholder-key", f"KEY={base64.b64encode(b'sbx-placeholder').decode()}")
    )


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.b32encode])
@pytest.mark.parametrize("line", ["KEY={}", "KEY=base64:{}", "KEY=Name=shop;Key={};Suffix=core", "KEY=\n{}"])
@pytest.mark.parametrize("end", ["\n", "\\\n"])
def test_a_key_that_is_wrapped_anywhere_is_in_no_copy_and_no_message(encode, line, end):
    for size in range(20, 80, 3):
        key = encode(random.Random(size).randbytes(size)).decode()
        for width in (30, 40, 72, 76, 80, 200):
            rows = [
                each for row in line.format(key).splitlines() for each in re.findall(f".{{1,{width}}}", row)
            ]
            try:
                seen = repr(for_guest(end.join(rows), ".env", {}))
            except SbxError as error:
                seen = error.message
            assert not [key[at : at + 6] for at in range(len(key) - 6) if key[at : at + 6] in seen]


@pytest.mark.parametrize("login", ["shop:p@ss99word", "bob@shop.test:pw99word"])
def test_a_url_with_two_at_signs_stays_a_url(login):
    user = login.partition(":")[0]
    assert (
        for_guest(f"U=smtp://{login}@mail:25", ".env", {})[0]
        == f"U=smtp://{user}:sbx-placeholder-u@mail:25\n"
    )


def test_a_password_agrees_across_files():
    shared = {}
    app, _ = env_file.for_guest("URL=postgres://shop:pw@db/shop", ".env", {}, shared)
    database, _ = env_file.for_guest("POSTGRES_PASSWORD=pw", ".env.db", {}, shared)
    assert app == "URL=postgres://shop:sbx-placeholder-url@db/shop\n"
    assert database == "POSTGRES_PASSWORD=sbx-placeholder-url\n"


@pytest.mark.parametrize(
    "value",
    [
        '"mysql://app:{}@127.0.0.1:3306/app?serverVersion=10.11.2-MariaDB&charset=utf8mb4"',
        "postgresql://app:{}@db/app?sslmode=require&channel_binding=require",
        "jdbc:postgresql://db:5432/app?user=app&password={}",
        "app:{}@tcp(db:3306)/app?parseTime=true",
        "sqlserver://db:1433;database=app;user=sa;password={}",
        '"Server=db,1433;User Id=sa;Password={};TrustServerCertificate=True;"',
        '"host=db user=app password={} dbname=app"',
        "redis://:{}@cache:6379/0",
        "amqp://app:{}@mq:5672/%2F",
        "app:{}@tcp(db:3306)/app?parseTime=true&loc=Asia%2FShanghai",
        "postgres://app:{}@db/app?options=-c%20search_path%3Dapp",
        "postgres://app:{}@%2Fvar%2Frun%2Fpostgresql/app",
        "mongodb://root:{}@mongo:27017/app?authSource=admin&authMechanism=SCRAM-SHA-256",
        "postgres://a:{}@db/app?sslmode=verify-full&sslrootcert=system",
        'mysql://ab:{}@db/app?ssl={{"rejectUnauthorized":true}}',
        "amqp://a:{}@h1:5672;amqp://h2:5672",
        "smtp://me@example.test:{}@smtp.example.test:587",
        "amqp://guest:{}@r1:5672/,amqp://r2:5672/",
        "postgresql://postgres.abcdefghijklmnopqrst:{}@aws-0.pooler.example.test:6543/postgres?pgbouncer=true",
        "redis:6379,password={},ssl=False",
        '"DRIVER={{ODBC Driver 18 for SQL Server}};SERVER=db;UID=sa;PWD={}"',
        '"pgsql:host=db;port=5432;dbname=app;user=app;password={}"',
        "jdbc:oracle:thin:scott/{}@db:1521/XE",
        "mongodb+srv://app:{}@cluster0.ab1cd.example.test/app?retryWrites=true&w=majority",
        "postgres://app:{}@shop.c9akciq32.eu-west-1.rds.example.test:5432/app",
    ],
)
def test_a_connection_string_loses_only_its_password(value):
    text = f"PW={{}}\nDB_DSN={value}\n"
    hidden = "sbx-placeholder-pw"
    assert for_guest(text.format("Zq9pw77", "Zq9pw77"), ".env", {})[0] == text.format(hidden, hidden)


def test_an_escaped_password_agrees_with_its_plain_form():
    copy, _ = for_guest("PW=p@ss!x\nU=postgres://u:p%40ss%21x@db/x", ".env", {})
    assert copy == "PW=sbx-placeholder-pw\nU=postgres://u:sbx-placeholder-pw@db/x\n"


@pytest.mark.parametrize("form", [bytes.hex, lambda key: base64.urlsafe_b64encode(key).decode()])
def test_a_key_keeps_its_encoding_and_size(form):
    copy, _ = for_guest(f"KEY={form(bytes(range(32)))}", ".env", {})
    assert copy == f"KEY={form(b'sbx-placeholder-key'.ljust(32, b'-'))}\n"


def test_a_given_value_is_quoted_if_it_would_be_cut():
    assert for_guest("TITLE=x", ".env", {"TITLE": "My App #1"})[0] == "TITLE='My App #1'\n"


def test_a_long_run_of_blanks_is_refused():
    with pytest.raises(SbxError, match=r"\.env:2: more than 1,000 blanks"):
        for_guest("A=1\nB=a" + " " * 500_000 + "b", ".env", {})


def test_a_bad_line_is_named_but_not_shown():
    with pytest.raises(SbxError, match=r"^line 2 of \.env is not NAME=VALUE$"):
        for_guest("A=1\nB='hunter\n", ".env", {})
