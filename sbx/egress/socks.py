"""Opens a connection through a SOCKS5 proxy. The proxy gets the name, and resolves it itself."""

from typing import Any

from socksio import ProtocolError, socks5

from sbx.egress.tls import TlsPipe
from sbx.errors import SbxError
from sbx.http.pipes import SocketPipe
from sbx.uplink.routes import UpstreamProxy

_IPV4, _IPV6 = 1, 4


async def connect(pipe: SocketPipe | TlsPipe, proxy: UpstreamProxy, host: str, port: int) -> None:
    session, received = socks5.SOCKS5Connection(), bytearray()

    async def take(count: int) -> bytes:
        while len(received) < count:
            if not (data := await pipe.read(4096)):
                raise ProtocolError
            received.extend(data)
        taken, received[:count] = bytes(received[:count]), b""
        return taken

    async def send(request: Any) -> None:
        session.send(request)
        await pipe.write(session.data_to_send())

    methods = socks5.SOCKS5AuthMethod
    offered = [methods.NO_AUTH_REQUIRED, *([methods.USERNAME_PASSWORD] if proxy.login else [])]
    try:
        await send(socks5.SOCKS5AuthMethodsRequest(offered))
        chosen = getattr(session.receive_data(await take(2)), "method", None)
        if chosen == methods.USERNAME_PASSWORD and proxy.login:
            await send(socks5.SOCKS5UsernamePasswordRequest(*proxy.login))
            chosen = chosen if getattr(session.receive_data(await take(2)), "success", False) else None
        if chosen not in offered:
            hint = "put USER:PASSWORD@ in its URL, in upstream_proxy under [network]"
            raise SbxError("the upstream proxy wants a valid user name and password", hint)
        await send(socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, (host, port)))
        # The library takes only a whole reply, whose length depends on the kind of address in it.
        head = await take(5)
        reply = session.receive_data(head + await take({_IPV4: 5, _IPV6: 17}.get(head[3], head[4] + 2)))
    except ProtocolError:
        raise SbxError(
            "the upstream proxy does not speak SOCKS5", "check upstream_proxy under [network]"
        ) from None
    assert isinstance(reply, socks5.SOCKS5Reply)
    if reply.reply_code != socks5.SOCKS5ReplyCode.SUCCEEDED:
        why = reply.reply_code.name.lower().replace("_", " ")
        raise SbxError(
            f"the upstream proxy refused the connection ({why})",
            "list the host in no_proxy, or ask its owner",
        )
    pipe.unread(bytes(received))
