"""The ways to call from a trio task, all built on the router's synchronous door."""
