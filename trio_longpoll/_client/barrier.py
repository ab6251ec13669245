"""The read barrier, which keeps a read from the mirror from missing an earlier write. No I/O.

A client writes by a request and reads from its mirror, and the two travel apart: a publish can be
acknowledged long before the feed brings it. A read that must not miss it waits at a barrier.

The tool for that is a *round*: a numbered request on the feed, which one batch answers. The server
builds that batch after it has got the request, so the batch has all that the server knew when the
round began. A barrier is therefore just a round's number. A read takes the number of the next
round to begin, and may go on once that round, or a later one, has *passed*. A round that is open
already will not do, since its batch may be on its way.

The server of the feed need not be the one that took the write, and may lag behind it. So each
round also names the client's newest write, and the server holds its answer until it has that.

One case is left. Snapshot ids of two epochs have no order, so if the write went to a new epoch (a
host that has restarted) while the mirror is of the old one, the round cannot name it. Its batch
brings the mirror into the new epoch, maybe to a point before the write. Such a round does not
pass, and the next, which can name the write, does.
"""

from .._core.state.changes import ChangeSet
from .._core.state.snapshots import is_ahead, parse_id


class ReadBarrier:
    """Numbers the rounds, and knows whether the mirror lacks one of the client's own writes."""

    def __init__(self, mirror: ChangeSet) -> None:
        self._mirror = mirror
        self._next_round = 1
        #: The highest barrier that a read waits at, and the highest that has been passed.
        self._awaited = self._passed = 0
        #: The snapshot id of the client's newest write.
        self._written = ""
        #: The write that the open round could not name, if any.
        self._unnamed = ""
        #: While the mirror lacks a write to keys that it holds: the barrier that will bring it.
        self._write_barrier: int | None = None

    # Reads

    def request(self) -> int:
        """Ask for a round, and return the barrier to wait at."""
        self._awaited = self._next_round
        return self._awaited

    def has_passed(self, barrier: int) -> bool:
        return barrier <= self._passed

    @property
    def needs_round(self) -> bool:
        return not self.has_passed(self._awaited)

    # Writes

    def note_write(self, snapshot_id: str, *, mirrored: bool) -> None:
        """``mirrored`` says whether the write may have changed keys that the mirror holds."""
        if not is_ahead(self._written, snapshot_id):
            self._written = snapshot_id
        if mirrored and not self._mirror_has_write():
            self._write_barrier = self._next_round

    @property
    def lacks_write(self) -> bool:
        """Whether a read from the mirror could now miss one of the client's own writes."""
        return self._write_barrier is not None

    def write_to_await(self) -> str | None:
        """The write that a server should wait for, if it is known to be ahead of the mirror."""
        seen = self._mirror.snapshot_id
        if self._written and (not seen or is_ahead(self._written, seen)):
            return self._written
        return None

    # The feed

    def begin_round(self) -> int:
        """Return the number of the round that begins now."""
        self._unnamed = "" if self.write_to_await() else self._written
        self._next_round += 1
        return self._next_round - 1

    def confirm_round(self, number: int) -> None:
        """The batch of the open round is in the mirror."""
        if is_ahead(self._unnamed, self._mirror.snapshot_id):
            self._write_barrier = self._next_round
            return
        self._passed = number
        if self._write_barrier is not None and self.has_passed(self._write_barrier):
            self._write_barrier = None

    def note_batch(self) -> None:
        """Most writes come by themselves, in an ordinary batch, and then need no round."""
        if self.lacks_write and self._mirror_has_write():
            self._write_barrier = None

    def _mirror_has_write(self) -> bool:
        epoch, position = parse_id(self._written)
        mirror_epoch, mirror_position = parse_id(self._mirror.snapshot_id)
        return epoch == mirror_epoch and position <= mirror_position
