"""Snapshot ids: ``{epoch}-{position}``.

An *epoch* is one unbroken run of a source's history, and a *position* counts publishes within it.
A stored source starts a new epoch each time it opens, and carries the count on. Its earlier epochs
stay valid up to the position at which each ended; an id past that end comes from a history that
was lost, to a restored backup for one.
"""

import secrets

KEPT_EPOCHS = 32


def new_epoch() -> str:
    return secrets.token_hex(6)


def format_id(epoch: str, position: int) -> str:
    return f"{epoch}-{position}"


def parse_id(snapshot_id: str) -> tuple[str, int]:
    """Return the epoch and the position. The epoch of a malformed id is empty."""
    epoch, _, position = snapshot_id.rpartition("-")
    if epoch and len(position) < 20 and position.isascii() and position.isdigit():
        return epoch, int(position)
    return "", 0


def is_ahead(snapshot_id: str, of: str) -> bool:
    """Whether both ids are of one epoch, and ``snapshot_id`` is the later."""
    epoch, position = parse_id(snapshot_id)
    other_epoch, other_position = parse_id(of)
    return epoch == other_epoch and position > other_position


class Timeline:
    """The present snapshot id, and the ends of the epochs that led to it."""

    def __init__(self) -> None:
        #: Empty until the first call of ``move_to`` or ``restart_at``.
        self.snapshot_id = ""
        self.epoch = ""
        self.position = 0
        #: The position after which every removal is known.
        self.horizon = 0
        self._earlier_epochs: dict[str, int] = {}

    def locate(self, snapshot_id: str) -> int | None:
        """The position of an id, or None if it is not in this history."""
        epoch, position = parse_id(snapshot_id)
        end = self.position if epoch == self.epoch else self._earlier_epochs.get(epoch, -1)
        return position if epoch and position <= end else None

    def earlier_ids(self) -> list[str]:
        """The last id of each earlier epoch, oldest first."""
        return [format_id(epoch, end) for epoch, end in self._earlier_epochs.items()]

    def step(self) -> str:
        """Move to the next position of this epoch, and return its id."""
        self.position += 1
        self.snapshot_id = f"{self.epoch}-{self.position}"
        return self.snapshot_id

    def move_to(self, snapshot_id: str) -> None:
        """Move to an id that continues this history."""
        epoch, position = parse_id(snapshot_id)
        if self.epoch and epoch != self.epoch:
            self._add_earlier_epoch(self.snapshot_id)
        self.snapshot_id, self.epoch, self.position = snapshot_id, epoch, position

    def restart_at(self, snapshot_id: str) -> None:
        """Move to an id that does not continue this history: no cursor before it can be served."""
        self._earlier_epochs.clear()
        self.snapshot_id = snapshot_id
        self.epoch, self.position = parse_id(snapshot_id)
        self.horizon = self.position

    def _add_earlier_epoch(self, last_id: str) -> None:
        epoch, end = parse_id(last_id)
        self._earlier_epochs[epoch] = max(end, self._earlier_epochs.get(epoch, 0))
        if len(self._earlier_epochs) > KEPT_EPOCHS:
            del self._earlier_epochs[next(iter(self._earlier_epochs))]
