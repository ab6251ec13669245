"""A Flask app that reads a flag, and calls the replicas of `fastapi_shop.py`.

    gunicorn --workers 4 --threads 8 flask_front:app

Each worker has a client of its own, with or without `--preload`, and its threads share that.
"""

import atexit
import json
import os
from contextlib import ExitStack

from flask import Flask

from trio_longpoll import blocking
from trio_longpoll.transports.http import HTTPTransport, Request

app = Flask(__name__)

# These blocks stay open for the life of the worker.
stack = ExitStack()
atexit.register(stack.close)
client = stack.enter_context(blocking.open_client("http://127.0.0.1:7411"))
banner = stack.enter_context(blocking.open_value(client, "banner", default=""))
shop = stack.enter_context(blocking.open_router(client, "shop", HTTPTransport()))


@app.get("/")
def home() -> dict[str, object]:
    reply = shop.call(Request("GET", "/"), timeout=10)
    return {"worker": os.getpid(), "banner": banner.value, "shop": json.loads(reply.body)}
