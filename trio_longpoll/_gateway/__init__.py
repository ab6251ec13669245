"""An HTTP reverse proxy, made of the router and the HTTP code.

``proxy`` decides what to do with a request, and ``relay`` takes it to a replica and back.
"""
