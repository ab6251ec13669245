"""The router, its policies, and the records by which replicas make themselves known."""

__all__: list[str] = []
