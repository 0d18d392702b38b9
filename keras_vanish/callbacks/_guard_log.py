"""What the guard did, as events and as printed lines."""

from dataclasses import replace

from keras_vanish._show import tables
from keras_vanish.history import Event

_PLACES_NAMED = 3


class GuardLog:
    """Prints each action. Of skipped batches, it prints the first of each kind and then totals."""

    def __init__(self, events: list[Event], verbose: int) -> None:
        self.events, self._verbose = events, verbose
        self._kinds: set[str] = set()
        self._skips = self._skips_told = 0

    def skipped(self, event: Event) -> None:
        is_new = event.kind not in self._kinds
        self._kinds.add(event.kind)
        self._skips, self._skips_told = self._skips + 1, self._skips_told + is_new
        self.add(event, "skipped", "The batch was skipped." if is_new else "")

    def add(self, event: Event, action: str, words: str) -> None:
        self.events.append(replace(event, action=action))
        if words:
            self._say(f"{event.description()} {words}")

    def end_epoch(self, epoch: int) -> None:
        # The same bad rows come back in each epoch, so only a total that has doubled is news.
        if self._skips >= 2 * max(self._skips_told, 1):
            self._skips_told = self._skips
            self._say(f"{self._skips:,} batches were skipped by the end of epoch {epoch + 1}.")

    def last_skipped(self) -> str:
        skipped = [event for event in self.events if event.action == "skipped"]
        return "; ".join(event.place() for event in skipped[-_PLACES_NAMED:])

    def _say(self, line: str) -> None:
        if self._verbose:
            print(f"TrainingGuard: {tables.printable(line)}")
