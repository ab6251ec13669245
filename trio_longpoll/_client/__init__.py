"""The source that mirrors a server."""
