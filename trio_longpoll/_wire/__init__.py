"""The messages of the protocol and their framing. No I/O."""
