"""`LatestResult`: a result that the chains of one problem share, across threads."""

from collections.abc import Callable
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

from pymc_geodesic.common.equality import have_equal_values


class LatestResult[T]:
    """Keeps one result for each owner, for as long as that owner exists."""

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[Any, tuple[Any, T]] = WeakKeyDictionary()
        self._lock = Lock()

    def get(self, owner: Any, key: Any, compute: Callable[[], T]) -> T:
        """Call ``compute``, unless the latest call for ``owner`` had an equal ``key``."""
        with self._lock:
            entry = self._entries.get(owner)
            if entry is None or not (entry[0] is key or have_equal_values(entry[0], key)):
                entry = self._entries[owner] = key, compute()
            return entry[1]
