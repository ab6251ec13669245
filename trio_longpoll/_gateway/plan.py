"""What follows from a request's head alone. Requests with the same head share it."""

import attrs

from .._http.messages.heads import Headers
from .._routing.calls.call import CallSpec
from .._routing.calls.door import Door


@attrs.define(eq=False)
class Plan:
    """A head that has passed every check, and where its requests go."""

    door: Door
    spec: CallSpec
    #: How many seconds its caller will wait for a response.
    patience: float
    #: The headers to pass on, and what ``HeaderRules.encode`` has made of them.
    headers: Headers
    lines: bytes
    has_host: bool
    is_websocket: bool
    #: Whether its body must be read whole, because it may name a model.
    names_model: bool
