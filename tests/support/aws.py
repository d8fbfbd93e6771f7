"""A verifier of AWS signatures, written from their specification. It shares no code with botocore."""

import functools
import hashlib
import hmac
import re
from urllib.parse import quote, unquote

from tests.support.upstream import Reply

KEY_ID, SECRET, TOKEN = (
    "ASIAMADEUP0123456789",
    "made/up+secret/0123456789abcdefghijklmno",
    "made-up-session-token-0123",
)
_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)"
)


def _sha(data):
    return hashlib.sha256(data).hexdigest()


def _sign(scope, *lines):
    key = functools.reduce(
        lambda key, part: hmac.digest(key, part.encode(), "sha256"),
        scope.split("/"),
        f"AWS4{SECRET}".encode(),
    )
    return hmac.digest(key, "\n".join(lines).encode(), "sha256").hex()


def verified_body(request):
    """Raises AssertionError unless the request, and each of its chunks, is signed with the real key."""
    key_id, scope, names, signature = _AUTHORIZATION.fullmatch(request.headers["Authorization"]).groups()
    names, stamp = names.split(";"), request.headers["X-Amz-Date"]
    assert (key_id, request.headers["X-Amz-Security-Token"]) == (KEY_ID, TOKEN)
    assert {"host", *(each.lower() for each in request.headers if each.lower().startswith("x-amz-"))} <= {
        *names
    }
    path, _, query = request.target.partition("?")
    pairs = [
        [quote(unquote(part), safe="") for part in pair.partition("=")[::2]]
        for pair in query.split("&")
        if pair
    ]
    claimed = request.headers["X-Amz-Content-SHA256"] or _sha(request.body)
    canonical = [
        request.method,
        quote(unquote(path) if "/s3/" in scope else path),
        "&".join(map("=".join, sorted(pairs))),
        *(
            f"{name}:{','.join(' '.join(each.split()) for each in request.headers.get_all(name))}"
            for name in names
        ),
        "",
        ";".join(names),
        claimed,
    ]
    assert signature == _sign(scope, "AWS4-HMAC-SHA256", stamp, scope, _sha("\n".join(canonical).encode()))
    if not claimed.startswith("STREAMING-AWS4"):
        assert "UNSIGNED" in claimed or claimed == _sha(request.body)
        return request.body
    rest, content, size = request.body, b"", None
    while size != 0:
        head, _, rest = rest.partition(b"\r\n")
        size, given = int(head.partition(b";")[0], 16), head.partition(b"=")[2].decode()
        data, rest = rest[:size], rest[size + 2 * bool(size) :]
        assert given == _sign(
            scope, "AWS4-HMAC-SHA256-PAYLOAD", stamp, scope, signature, _sha(b""), _sha(data)
        )
        content, signature = content + data, given
    if claimed.endswith("TRAILER"):
        checksum, given = rest.split()
        expected = _sign(scope, "AWS4-HMAC-SHA256-TRAILER", stamp, scope, signature, _sha(checksum + b"\n"))
        assert given.decode() == f"x-amz-trailer-signature:{expected}"
    return content


def checking(handler):
    """A handler that refuses a bad signature, as AWS does."""

    def handle(request):
        try:
            verified_body(request)
        except (AssertionError, AttributeError, TypeError):
            return Reply(403, body=b"<Error><Code>SignatureDoesNotMatch</Code></Error>")
        return handler(request)

    return handle


def write_profile(home, name="default"):
    (home / ".aws").mkdir(exist_ok=True)
    (home / ".aws/config").write_text(f"[profile {name}]\nregion = eu-west-1\n")
    (home / ".aws/credentials").write_text(
        f"[{name}]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
        f"aws_session_token = {TOKEN}\n"
    )
