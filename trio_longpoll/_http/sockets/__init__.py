"""Sockets, TLS and timers: all that moves bytes to and from the machines."""
