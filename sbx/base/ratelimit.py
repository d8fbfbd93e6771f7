"""Rate limiting. The caller supplies the time."""


class TokenBucket:
    """Allows `burst` events at once, and `rate` events a second after that."""

    def __init__(self, burst: float, rate: float) -> None:
        self.burst, self.rate = burst, rate
        self._used = self._updated = 0.0

    def take(self, now: float) -> bool:
        self._used, self._updated = max(0.0, self._used - (now - self._updated) * self.rate), now
        if self._used + 1 > self.burst:
            return False
        self._used += 1
        return True

    def refund(self) -> None:
        self._used -= 1
