"""How often a router may repeat calls."""

import math

from ..replicas.table import Table
from .call import Call

#: The budget is counted in periods of this many seconds.
PERIOD = 5.0


class Retries:
    """What is left of the retry budget.

    The budget covers this period and the last. It reads the router's totals, so that a call need
    not pay into it.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self.period_ends = -math.inf
        #: The totals of calls and retries when the last period began, and when this one did.
        self._last = self._this = (0, 0)

    def begin_period(self, now: float) -> None:
        totals = self._table.totals.calls, self._table.totals.retries
        self._last = self._this if now < self.period_ends + PERIOD else totals
        self._this = totals
        self.period_ends = now + PERIOD

    def has_turns_left(self, call: Call) -> bool:
        return call.retries < self._table.settings.retry_budget.per_call

    def spend(self, now: float, share: float = 1) -> bool:
        """Pay for one retry, if that keeps within this share of the budget."""
        if now >= self.period_ends:
            self.begin_period(now)
        budget, totals = self._table.settings.retry_budget, self._table.totals
        allowed = budget.reserve + budget.ratio * (totals.calls - self._last[0])
        if can_pay := totals.retries - self._last[1] + 1 <= share * allowed:
            totals.retries += 1
        return can_pay
