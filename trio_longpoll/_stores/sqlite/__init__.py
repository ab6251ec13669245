"""State in a file."""
