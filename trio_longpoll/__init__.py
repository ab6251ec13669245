"""Push changing state to many listeners, and route requests to the replicas that it names."""

import lazy_loader

# The names are in __init__.pyi. A program loads only the parts that it uses.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
