"""The id of a replica that was given none, and the name that its certificate must have."""

import hashlib
import re
import secrets
import socket
from ipaddress import ip_address

from ..._http.messages.hosts import is_loopback

#: A private field of ``metadata``, in records that are made from DNS or Kubernetes. It has the name
#: that the replica's certificate must match.
SERVER_NAME = "_server_name"

#: A URL or ``host:port``. An ``@`` after a slash may end a password, so such text does not match.
_ADDRESS = re.compile(
    r"(?:[\w+.-]+://)?(?:[^/]*@)?(?P<host>[\w.-]+|\[[\w:.%]+\])(?P<port>:\d+)?(?P<rest>[/?#][^@]*)?"
)


def default_id(address: str) -> str:
    """An id that stands for an address, and shows no more of it than the host and the port.

    Drains go by id, so a replica that restarts at the same address must come back under the same.
    If the address means something else on each machine, the id starts with this machine's name.
    If it still holds ``{port}``, the port is whichever is free and says nothing of who listens on
    it, so the id is random.
    """
    if "{port}" in address:
        return secrets.token_hex(6)
    if (found := _ADDRESS.fullmatch(address)) is None:  # A socket's path, for one.
        return f"{socket.gethostname()}-{_digest(address)}"
    host, port, rest = found["host"].lower(), found["port"] or "", (found["rest"] or "").rstrip("/")
    machine = f"{socket.gethostname()}-" if _is_this_machine(host.strip("[]")) else ""
    return f"{machine}{host}{port}{f'-{_digest(rest)}' if rest else ''}"


def _is_this_machine(host: str) -> bool:
    try:
        return is_loopback(host) or ip_address(host).is_unspecified
    except ValueError:
        return host.removesuffix(".").endswith(".localhost")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
