"""What ``--openai`` adds to a gateway: it knows the APIs of model servers."""
