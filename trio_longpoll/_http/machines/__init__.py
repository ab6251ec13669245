"""Both ends of HTTP/1.1 as synchronous state machines, and the tunnel that may follow."""
