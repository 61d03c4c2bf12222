"""Who may call the server."""

import hmac
import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from clickcross.serving.server.messages import Headers, Refusal
from clickcross.serving.server.settings import ServerSettings


def require_access(headers: Headers, settings: ServerSettings) -> None:
    """Raises `Refusal` unless the request has the token or, where there is none, comes from this machine."""
    if settings.token:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if not (hmac.compare_digest(token.strip(), settings.token.encode()) and scheme.lower() == b"bearer"):
            raise Refusal(
                "unauthorized", "Send the server's token in the header 'Authorization: Bearer TOKEN'."
            )
    elif not settings.no_auth:
        # Any web page can make a browser call loopback, directly or by pointing its own name there.
        host = b"//" + headers.get(b"host", b"localhost")
        if not (_is_local(host) and _is_local(headers.get(b"origin", host))):
            raise Refusal(
                "forbidden",
                "The request's Host or Origin is not this machine. To serve others, set a token or pass --no-auth.",
            )


@lru_cache(maxsize=64)
def _is_local(url: bytes) -> bool:
    try:
        name = urlsplit(url.decode()).hostname or ""
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
