"""A whole fleet of real processes under an ordinary load, and what the status says meanwhile.

Two models are served to several tenants, of which one floods now and then. Callers press Stop, and
some streams last a minute. First one model's engines fail and hang. Then the processes are killed,
paused and restarted.

Run it with ``python -m tests.proof.drill --seconds 300 --seed 1``. It needs Linux and etcd.
"""
