"""Serving a source over HTTP."""
