"""Ways for a router to reach replicas: ``local``, ``http`` and ``grpc``."""
