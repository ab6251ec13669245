"""A gateway before the replicas of some records."""

import trio

from trio_longpoll import open_gateway, open_host

from .reporting import arguments, asked, report


async def main(records, **options):
    async with open_host() as host:
        host.notify_changed({f"replicas/s/{n}": record for n, record in enumerate(records)})
        async with open_gateway(host, {"/": "s"}, port=0, **options) as gateway:
            report(url=gateway.url)
            await asked()


if __name__ == "__main__":
    trio.run(lambda: main(**arguments()))
