"""The synchronous core of a router: its door, its queue, and the choice of a slot."""
