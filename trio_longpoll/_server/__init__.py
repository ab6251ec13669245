"""Serving a source over HTTP.

``builtin.py`` and ``asgi.py`` are the two ways in. Both hand each request to ``api.py``, which
checks it (``authorizer.py``, by the tokens in ``access/``) and runs its route (``routes/``). A
route that listens leaves a feed behind, and ``feeds/`` sends that feed its batches.
"""
