# Written by sdk/python/generate.py from _async/batch.py. Do not edit.
"""The handle of a batch."""

from typing import Unpack

from .. import _proto
from ..batches import Attempt, Scores, Totals, VerifyOptions, parsed, verify_flags
from ..errors import Error
from ..options import check
from . import io
from .runs import Task


class Batch(Task):
    """Attempts at many cases, which the server runs and grades. `wait` gives the outcome of the whole."""

    def scores(self) -> Scores:
        """What `ax results` has at this moment."""
        items: list[Attempt] = []
        totals = None
        for reply in self._connection.stream(
            "Results", lambda: _proto.ResultsRequest(run=self._ref, skip=len(items))
        ):
            if reply is not None:
                items.extend(parsed(Attempt, row) for row in reply.items_json)
                totals = parsed(Totals, reply.summary_json) if reply.summary_json else None
        if totals is None:
            raise Error(f"the results of {self.name} were cut short")
        return Scores(items, totals)

    def verify(self, command: str, **options: Unpack[VerifyOptions]) -> None:
        """Starts to grade a batch that has ended again, as `ax verify -d` does. It runs no agent."""
        check(options, VerifyOptions)
        io.blocking(
            self._connection.server.run, "verify", "-d", *verify_flags(command, options), f"task/{self.name}"
        )
