"""What one router knows of its replicas, each by itself and together in pools."""
