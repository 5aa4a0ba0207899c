"""How long a transfer thread rests between turns.

A thread that has slept is slow to start again, by 0.1 ms and more. One that never sleeps keeps the
GIL from an engine's thread. So it spins only just after something has happened, and only while no
other thread wants to run.
"""

import math
import time

TICK_SECONDS = 0.05  # how often deadlines are checked, and the longest sleep
BUSY_SECONDS = 2e-5  # the sleep while data moves
FENCE_SECONDS = 1e-3  # between looks at a forward pass that a request waits for

SPIN_SECONDS = 3e-4
LINGER_SECONDS = 1e-3  # of polling before it blocks, as answers come within that
DISPLACED_SECONDS = 1.5e-4  # an empty turn this long was kept from the GIL or from its core
POLITE_SECONDS = 0.01  # with no spinning, after such a turn


class Pace:
    def __init__(self, *, spins: bool) -> None:
        self._stirred, self._spun = -math.inf, math.inf
        self._polite_until = -math.inf if spins else math.inf
        self._worked = False

    def stir(self) -> None:
        """Something has happened, and so more is about to."""
        self._worked = True

    def rest(self, *, moving: bool, fenced: bool) -> float:
        """End a turn, perhaps with a short sleep. Returns how long to wait for a message."""
        now, spun, self._spun = time.monotonic(), self._spun, math.inf
        if self._worked:
            self._worked, self._stirred = False, now
            return 0
        if now - spun > DISPLACED_SECONDS:
            self._polite_until = now + POLITE_SECONDS
        quiet = now - self._stirred
        if quiet < SPIN_SECONDS and now > self._polite_until:
            self._spun = now
        elif moving or quiet < LINGER_SECONDS:
            time.sleep(BUSY_SECONDS)
        else:
            return FENCE_SECONDS if fenced else TICK_SECONDS
        return 0
