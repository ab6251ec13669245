"""Push changing state to many listeners, and route requests to the replicas that it names."""

from ._client.client import Client as Client
from ._client.client import open_client as open_client
from ._core.batch import Batch as Batch
from ._core.batch import Update as Update
from ._core.errors import AuthError as AuthError
from ._core.errors import ConflictError as ConflictError
from ._core.errors import LeaseLostError as LeaseLostError
from ._core.errors import LimitError as LimitError
from ._core.errors import LongPollError as LongPollError
from ._core.errors import SourceUnavailableError as SourceUnavailableError
from ._core.host import Host as Host
from ._core.host import open_host as open_host
from ._core.lease import Lease as Lease
from ._core.listener import Listener as Listener
from ._core.source import Source as Source
from ._core.source import SourceStatistics as SourceStatistics
from ._core.value import Value as Value
from ._follow import open_value as open_value
from ._follow import open_view as open_view
from ._follow import run_callbacks as run_callbacks
from ._routing import *  # noqa: F403
from ._server.asgi import asgi_app as asgi_app
from ._server.builtin import Server as Server
from ._server.builtin import open_server as open_server
from ._stores import *  # noqa: F403
from ._wire.limits import Limits as Limits
