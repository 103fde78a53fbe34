"""Values within a budget, of which the least recently used go first."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    def __init__(self, budget: float) -> None:
        self._budget, self.used = budget, 0
        self._entries: dict[Hashable, tuple[Value, int]] = {}
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries[key] = self._entries.pop(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, size: int) -> None:
        with self._lock:
            if size <= self._budget and key not in self._entries:
                self._entries[key], self.used = (value, size), self.used + size
            while self.used > self._budget:
                self.used -= self._entries.pop(next(iter(self._entries)))[1]
