"""Error responses, as RFC 9457 problem details."""

from http import HTTPStatus

import msgspec

from .heads import Headers


class Refusal(Exception):
    """Raised by a handler to answer with an error. ``fields`` join the problem's own."""

    def __init__(self, status: int, detail: str, headers: Headers = (), **fields: object) -> None:
        super().__init__(detail)
        self.status = status
        self.headers = [(b"content-type", b"application/problem+json"), *headers]
        problem = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail, **fields}
        self.body = msgspec.json.encode(problem) + b"\n"
