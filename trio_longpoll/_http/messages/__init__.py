"""What HTTP messages and addresses are made of, and the rules for them. There is no I/O here."""
