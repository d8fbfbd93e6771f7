"""AWS requests, signed again on the host."""

import hashlib
import os

import pytest

from sbx import api
from sbx.base.errors import SbxError
from sbx.secrets import grants
from sbx.secrets.service import SecretService
from tests.support import aws
from tests.support.upstream import Reply

S3 = "s3.eu-west-1.amazonaws.com"
CHUNKED = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"


@pytest.fixture
def send(rig):
    aws.write_profile(rig.installation.home, "work")
    api.secrets.put("aws", aws_profile="work")
    grants.grant(rig.sandbox, "aws")
    server = rig.serve(S3, aws.checking(lambda request: Reply(body=str(request.headers).encode())))

    def send(method, target, body=None, service="s3", digest=None, key_id=None, kind="HMAC-SHA256", **more):
        scope = (
            f"{key_id or grants.placeholder(rig.sandbox, 'aws')}/20200101/eu-west-1/{service}/aws4_request"
        )
        headers = {
            "Authorization": f"AWS4-{kind} Credential={scope}, SignedHeaders=host, Signature={'0' * 64}",
            "X-Amz-Date": "20200101T000000Z",
            **({"X-Amz-Content-SHA256": digest} if digest else {}),
            **{name.replace("_", "-"): value for name, value in more.items()},
        }
        return rig.fetch(S3, target, headers, method, body)

    send.requests = server.requests
    return send


def test_requests_are_signed_with_the_hosts_key_and_clock_and_no_answer_shows_the_key(rig, send):
    big = os.urandom(300_000)
    answers = [
        send("GET", "/?prefix=a%20b&list-type=2&acl", digest=hashlib.sha256().hexdigest()),
        send("PUT", "/b/a%20%2B/%C3%A9:x", big, digest=hashlib.sha256(big).hexdigest(), x_amz_meta_a="b   c"),
        send("PUT", "/b/k", iter([big, big]), digest="STREAMING-UNSIGNED-PAYLOAD-TRAILER"),
        send(
            "POST", "/model/eu.claude-v1%3A0/invoke", iter([big, big]), "bedrock", x_amz_security_token="own"
        ),
    ]
    assert [each.status for each in answers] == [200] * 4
    assert send.requests[3].body == big + big and send.requests[3].headers["X-Amz-Date"] > "2026"
    assert not any(part.encode() in answers[0].content for part in (aws.KEY_ID, aws.SECRET, aws.TOKEN))
    assert aws.SECRET not in "".join(str(each.headers) for each in send.requests)
    assert [each["secrets"] for each in rig.records()] == [["aws"]] * 4
    assert rig.context.service(SecretService).environment()["AWS_REGION"] == "eu-west-1"


@pytest.mark.parametrize(
    "trailer", [b"", b"x-amz-checksum-crc32:AAAAAA==\r\nx-amz-trailer-signature:%064d\r\n" % 0]
)
def test_each_chunk_of_a_streamed_body_is_signed(send, trailer):
    chunks = [os.urandom(size) for size in (65536, 200_000, 1)]
    body = b"".join(b"%x;chunk-signature=%064d\r\n%b\r\n" % (len(each), 0, each) for each in chunks)
    body += b"0;chunk-signature=%064d\r\n%b\r\n" % (0, trailer)
    digest = CHUNKED + "-TRAILER" * bool(trailer)
    assert send("PUT", "/b/k", body, digest=digest).status == 200
    assert aws.verified_body(send.requests[0]) == b"".join(chunks)
    assert send("PUT", "/b/k", body[:70_000], digest=digest).status == 400
    assert len(send.requests) == 1


def test_what_would_bring_other_credentials_into_play_is_refused(send):
    who = "Action=GetCallerIdentity&Version=2011-06-15"
    for refused in (
        send("GET", "/", key_id="AKIAOFASTRANGER01234"),
        send("GET", "/?X-Amz-Credential=AKIAOFASTRANGER01234"),
        send("GET", "/", kind="ECDSA-P256-SHA256"),
        send("POST", "/", digest="STREAMING-AWS4-HMAC-SHA256-EVENTS"),
        send("POST", "/", "Action=GetSessionToken&Version=2011-06-15", "sts", digest="0" * 64),
        send("POST", "/?Action=AssumeRole", who, "sts"),
        send("POST", "/", f"{who}{'&' * 2000}Action=AssumeRole", "sts"),
    ):
        assert refused.status == 403 and b"error: " in refused.content
    assert send.requests == []
    assert send("POST", "/", who, "sts").status == 200


def test_the_placeholder_is_never_swapped_for_the_credentials(rig, send):
    held = grants.placeholder(rig.sandbox, "aws")
    assert rig.fetch(S3, headers={"Authorization": f"Bearer {held}"}).status == 403
    assert send.requests == []


def test_a_profile_that_gives_no_credentials_is_not_stored(folders):
    with pytest.raises(SbxError, match='AWS profile "nobody"'):
        api.secrets.put("aws", aws_profile="nobody")
    assert api.secrets.names() == []
    assert api.secrets.put("aws", "an-own-token", hosts=["a.test"]).variables == ["AWS"]
