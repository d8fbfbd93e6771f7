"""AWS Signature Version 4. The guest signs with a placeholder, and the proxy again with the real key."""

import hashlib
import re
from collections.abc import Callable
from urllib.parse import parse_qsl, quote, unquote

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from sbx.http.messages import Body, HttpRequest, MalformedError, header, without

# The sizes that the SDKs use are far smaller.
_MAX_CHUNK = 16 << 20
_MAX_LINE = 1024

_SCOPE = re.compile(
    rb"AWS4-HMAC-SHA256 +Credential=\w+/\d{8}/([a-z0-9-]{1,64})/([a-z0-9-]{1,64})/aws4_request,"
)
_CHUNK = re.compile(rb"([0-9a-fA-F]{1,8});chunk-signature=[0-9a-f]{64}\r\n")
_DIGEST = re.compile("[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_SIGNED_CHUNKS = ("STREAMING-AWS4-HMAC-SHA256-PAYLOAD", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER")
_TRAILER_SIGNATURE = b"x-amz-trailer-signature:"
_SIGNED_HEADERS = (b"x-amz", b"content-type", b"content-md5", b"content-encoding")
_WHO_AM_I = {("Action", "GetCallerIdentity"), ("Version", "2011-06-15")}
EMPTY = hashlib.sha256().hexdigest()


class UnsignableError(Exception):
    """The message completes "... cannot be signed: "."""


class _Auth(SigV4Auth):  # type: ignore[misc]
    digest = ""

    def payload(self, request: AWSRequest) -> str:
        return self.digest

    def _normalize_url_path(self, path: str) -> str:
        if self._service_name.startswith("s3"):  # its keys may hold '..' and '//', and are escaped only once
            return quote(unquote(path, "latin-1"), safe="/~", encoding="latin-1")
        return str(super()._normalize_url_path(path))


class Signer:
    """For one request. Raises UnsignableError."""

    def __init__(self, request: HttpRequest, credentials: str) -> None:
        scope = _SCOPE.match(header(request.headers, b"authorization"))
        if not scope:
            raise UnsignableError("sbx makes only version 4 signatures for one region")
        self._request, self._service = request, scope[2].decode()
        self._auth = _Auth(Credentials(*credentials.split()), self._service, scope[1].decode())
        self._claimed = header(request.headers, b"x-amz-content-sha256").decode("latin-1")
        if self._claimed and not (_DIGEST.fullmatch(self._claimed) or self._claimed in _SIGNED_CHUNKS):
            raise UnsignableError("sbx does not sign streams of events")
        # Whether `sign` needs the digest of the whole body. A server checks the one that a client claims.
        self.needs_body = not self._claimed or self._service == "sts"

    def check(self, start_of_body: bytes, size: int) -> None:
        """STS answers with new credentials, which the guest would then hold."""
        if self._service != "sts":
            return
        path, _, query = self._request.target.partition(b"?")
        asked = set(parse_qsl((query + b"&" + start_of_body).decode("latin-1"), keep_blank_values=True))
        other_protocol = header(self._request.headers, b"x-amz-target") or path != b"/"
        if asked != _WHO_AM_I or size > len(start_of_body) or other_protocol:
            raise UnsignableError(
                "STS would hand real credentials to the sandbox; only GetCallerIdentity passes"
            )

    def sign(self, body: Body, digest: str, reserve: Callable[[int], None]) -> Body:
        """Changes the request's headers, and returns the body to send. `reserve` is told what is buffered."""
        request = self._request
        headers = without(request.headers, b"authorization", b"x-amz-date", b"x-amz-security-token")
        url = f"https://host{request.target.decode('latin-1')}"
        self._aws = aws = AWSRequest(request.method.decode(), url)
        aws.headers["host"] = request.authority.decode()
        for name, value in headers:
            if name.startswith(_SIGNED_HEADERS):
                if not value.isascii():
                    raise UnsignableError(f"its header {name.decode()} is not ASCII")
                aws.headers[name.decode()] = value.decode()
        self._auth.digest = digest
        self._auth.add_auth(aws)
        for name in (b"authorization", b"x-amz-date", b"x-amz-security-token"):
            if made := aws.headers[name.decode()]:
                headers.append((name, made.encode()))
        request.headers = headers
        self._previous = aws.headers["authorization"].rpartition("=")[2]
        return self._with_signed_chunks(body, reserve) if self._claimed in _SIGNED_CHUNKS else body

    def _chained(self, kind: str, *digests: str) -> bytes:
        """The next signature of a chunked body. Each covers the one before."""
        context = (self._aws.context["timestamp"], self._auth.credential_scope(self._aws), self._previous)
        text = "\n".join([f"AWS4-HMAC-SHA256-{kind}", *context, *digests])
        self._previous = self._auth.signature(text, self._aws)
        return str(self._previous).encode()

    def _with_signed_chunks(self, source: Body, reserve: Callable[[int], None]) -> Body:
        """An aws-chunked body with new signatures. Its length stays the same."""
        signed, buffer, reserved = Body(), bytearray(), 0

        async def fill(size: int) -> None:
            while len(buffer) < size and (data := await source.read()):
                buffer.extend(data)

        async def next_chunk() -> None:
            nonlocal reserved
            await fill(_MAX_LINE)
            head = _CHUNK.match(bytes(buffer[:_MAX_LINE]))
            if not head or (size := int(head[1], 16)) > _MAX_CHUNK:
                raise MalformedError("its body is not in AWS's chunks of at most 16M")
            reserve(max(size - reserved, 0))
            reserved = max(size, reserved)
            end = head.end() + size + 2
            await fill(end if size else end + _MAX_LINE)
            rest = bytes(buffer[head.end() : end if size else None])
            del buffer[: head.end() + len(rest)]
            if len(rest) < size + 2 or not (size or source.done):
                raise MalformedError("its body does not end as AWS's chunks do")
            signature = self._chained("PAYLOAD", EMPTY, hashlib.sha256(rest[:size]).hexdigest())
            if not size and self._claimed.endswith("TRAILER"):
                rest = self._signed_trailer(rest)
            signed.put(b"%b;chunk-signature=%b\r\n%b" % (head[1], signature, rest))
            signed.ended = not size

        signed.pull = next_chunk
        return signed

    def _signed_trailer(self, trailer: bytes) -> bytes:
        fields, mark, after = trailer.partition(_TRAILER_SIGNATURE)
        if len(after) < 64:
            raise MalformedError("its trailer has no signature")
        canonical = b"".join(line + b"\n" for line in fields.splitlines() if line)
        return fields + mark + self._chained("TRAILER", hashlib.sha256(canonical).hexdigest()) + after[64:]
