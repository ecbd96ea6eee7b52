"""Messages that travel beside the observations and actions."""

import threading
from typing import Any, Protocol


class Observer(Protocol):
    def on_received(self, side_channel: "SideChannel", key: str, value: Any) -> None: ...


class SideChannel:
    """Delivers key-value messages to observers, on the sender's thread, and stores values. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._observers: list[tuple[Observer, str | None]] = []
        self._values: dict[str, Any] = {}

    def register(self, observer: Observer, key: str | None = None) -> None:
        """Tell `observer` of messages under `key`, or of all messages. It hears each message once."""
        if not callable(getattr(observer, "on_received", None)):
            raise TypeError(f"An observer needs a method on_received(side_channel, key, value), got {observer!r}.")
        with self._lock:
            self._observers.append((observer, key))

    def unregister(self, observer: Observer, key: str | None = None) -> None:
        """Undo the registration of `observer` for `key`, or all its registrations."""
        with self._lock:
            self._observers = [
                (other, wanted)
                for other, wanted in self._observers
                if not (other is observer and key in (None, wanted))
            ]

    def send(self, key: str, value: Any, store_local: bool = False) -> None:
        """Tell the observers in the order they registered, then store the value if asked to.

        An observer's exception reaches the sender; the message then goes no further and is not stored.
        """
        with self._lock:
            observers = {id(observer): observer for observer, wanted in self._observers if wanted in (None, key)}
        for observer in observers.values():  # Outside the lock, so that an observer may send or unregister.
            observer.on_received(self, key, value)
        if store_local:
            self.store(key, value)

    def store(self, key: str, value: Any) -> None:
        """Keep `value` for `get`, telling nobody."""
        with self._lock:
            self._values[key] = value

    def get(self, key: str, default: Any = None) -> Any:
        with self._lock:
            return self._values.get(key, default)
