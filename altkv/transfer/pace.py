"""The transfer thread's time: its clock, and how long it rests between turns.

A thread that has slept is slow to start again, by 0.1 ms and more. One that never sleeps keeps the
GIL from an engine's thread. So it spins only just after something has happened, and only while no
other thread wants to run. The times were tuned beside an H100, on a host with 16 cores.
"""

import math
import time

TICK_SECONDS = 0.05  # how often deadlines are checked, and the longest sleep
BUSY_SECONDS = 2e-5  # the sleep while data moves
# The sleep while a request waits for a forward pass. The GPU is then behind the engine's thread,
# which can spare the GIL.
FENCE_SECONDS = 1e-4

SPIN_SECONDS = 3e-4
LINGER_SECONDS = 1e-3  # of polling before it blocks, as answers come within that
DISPLACED_SECONDS = 1.5e-4  # an empty turn this long was kept from the GIL or from its core
NO_SPIN_SECONDS = 0.01  # after such a turn


class Clock:
    """Monotonic time, less that for which this thread did not run.

    A rank that was stopped, or was compiling, could neither renew nor listen. When it wakes it must
    not blame its peers for the silence.
    """

    LONGEST_STEP = 1.0

    def __init__(self) -> None:
        self._now = 0.0
        self._last_reading = time.monotonic()

    def read(self) -> float:
        """Return the seconds since the start. Only the transfer thread may call this."""
        reading = time.monotonic()
        self._now += min(reading - self._last_reading, self.LONGEST_STEP)
        self._last_reading = reading
        return self._now


class Pace:
    """Decides, at the end of each turn, whether the thread spins, naps or blocks.

    Args:
        spins: Whether it may spin at all. On the CPU, that would take a core from the kernels.
    """

    def __init__(self, *, spins: bool) -> None:
        self._worked = False
        self._last_activity = -math.inf
        self._spun_at = math.inf  # the end of the previous turn, if it then spun
        self._no_spin_until = -math.inf if spins else math.inf

    def note_activity(self) -> None:
        """Something has happened, and so more is about to."""
        self._worked = True

    def rest(self, *, moving: bool, fenced: bool) -> float:
        """End a turn, perhaps with a short sleep, and return how long to wait for a message.

        Args:
            moving: Whether a kernel or a write is under way.
            fenced: Whether a command waits for the GPU.
        """
        now = time.monotonic()
        spun_at, self._spun_at = self._spun_at, math.inf
        if self._worked:
            self._worked = False
            self._last_activity = now
            return 0
        if now - spun_at > DISPLACED_SECONDS:
            self._no_spin_until = now + NO_SPIN_SECONDS
        quiet = now - self._last_activity
        if quiet < SPIN_SECONDS and now > self._no_spin_until:
            self._spun_at = now
        elif moving or quiet < LINGER_SECONDS:
            time.sleep(BUSY_SECONDS)
        elif fenced:
            time.sleep(FENCE_SECONDS)  # a wait for a message is rounded up to a millisecond
        else:
            return TICK_SECONDS
        return 0
