"""TLS on buffers in memory. trio's ``SSLStream`` can only be awaited, and so would need a task."""

import ssl
from contextlib import suppress

#: The most plaintext that one record holds. Encrypting a record at a time bounds both the
#: ciphertext that waits for a slow peer and OpenSSL's buffer, which never shrinks.
RECORD_SIZE = 16384


class TLS:
    """The client's end of a session if it is given a host name, and else the server's.

    Its methods raise ``ssl.SSLError``. After any of them, ``output`` may have something to send.
    """

    __slots__ = ("_incoming", "_session", "has_ended", "is_ready", "output")

    def __init__(self, context: ssl.SSLContext, hostname: str | None = None) -> None:
        self._incoming, self.output = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self.output, hostname is None, hostname)
        #: Whether the handshake is over, and whether the peer has said that it has sent everything.
        self.is_ready = self.has_ended = False

    def encrypt(self, data: bytes | bytearray | memoryview) -> bytes:
        self._session.write(data)
        return self.output.read()

    def decrypt(self, data: bytes) -> bytes:
        """Take in ciphertext, and return the plaintext of every record that is now whole."""
        self._incoming.write(data)
        parts = []
        try:
            if not self.is_ready:
                self._session.do_handshake()
                self.is_ready = True
            while self._incoming.pending and not self.has_ended:
                parts.append(self._session.read(RECORD_SIZE))
                self.has_ended = not parts[-1]
        except ssl.SSLZeroReturnError:
            self.has_ended = True
        except ssl.SSLWantReadError:
            pass
        return b"".join(parts)

    def end(self) -> None:
        # The session goes on to look for the peer's own alert, which HTTP need not wait for.
        with suppress(ssl.SSLError):
            self._session.unwrap()
