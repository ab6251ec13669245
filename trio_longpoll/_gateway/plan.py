"""What follows from a request's head alone. Requests with the same head share it."""

from typing import Any

import attrs

from .._http.messages.heads import Headers
from .._routing.calls.call import CallSpec
from .._routing.calls.door import Door
from .keys import Tenant


@attrs.define(eq=False)
class Plan:
    """A head that has passed every check, and where its requests go."""

    door: Door
    spec: CallSpec
    tenant: Tenant | None
    #: How many seconds its caller will wait for a response.
    patience: float
    #: The headers to pass on, and what ``HeaderRules.encode`` has made of them.
    headers: Headers
    lines: bytes
    has_host: bool
    is_websocket: bool
    #: The longest body that is read whole in order to route it. With 0, a long one is passed on.
    reads_body: int = 0
    #: For a service of models, what ``models/passage.py`` has made of the head.
    of_models: Any = None
