"""What an address, or a request's Host header, shows about who can be calling."""

import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit


@lru_cache(maxsize=16)
def cannot_be_rebound(host: str) -> bool:
    """Whether a Host header is safe from DNS rebinding: no one else's name server decides it."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name.rpartition(".")[2] != "localhost":
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def is_loopback(address: str) -> bool:
    """Whether an address to bind, or a peer's, is reachable from this machine only."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return address.lower().removesuffix(".") == "localhost"
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
