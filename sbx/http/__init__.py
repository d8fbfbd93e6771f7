"""HTTP/1.1 and HTTP/2 over any byte pipe, used by the proxy and the MCP gateway. It knows no policy.

llhttp and h2 do the parsing. The I/O is written here because ASGI servers listen on sockets, whereas a
guest's connection is a stream of the channel, and all of a guest's connections must share one memory budget.
The proxy also handles several times as many requests a second as mitmproxy: see docs/performance.md.
"""
