"""The transfer thread's time: its clock, and how long it rests between turns.

A thread that has slept is slow to start again, by 0.1 ms and more. One that never sleeps keeps the
GIL from an engine's thread. So it spins only just after something has happened, and only while no
other thread wants to run. The times were tuned beside an H100, on a host with 16 cores.
"""

import enum
import math
import time

TICK_SECONDS = 0.05  # how often deadlines are checked, and the longest sleep
BUSY_SECONDS = 2e-5  # the sleep while data moves
# The sleep while a request waits for a forward pass. The GPU is then behind the engine's thread,
# which can spare the GIL.
FENCE_SECONDS = 1e-4

SPIN_SECONDS = 3e-4
LINGER_SECONDS = 1e-3  # of polling before it blocks, as answers come within that
LISTEN_SECONDS = 1e-3  # the longest that it blocks while a peer writes
DISPLACED_SECONDS = 1.5e-4  # an empty turn this long was kept from the GIL or from its core
CROWDED_SECONDS = 0.01  # after such a turn, it polls only for what sends no message


class Activity(enum.Enum):
    """What a turn found, which decides how soon the next one comes."""

    DONE = enum.auto()  # no request is under way, so no answer is about to come
    IDLE = enum.auto()
    LISTENING = enum.auto()  # for the message that follows a peer's write
    WAITING = enum.auto()  # for a kernel or a write, which must be polled
    WORKED = enum.auto()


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
        on_gpu: On the CPU it never spins, which would take a core from the kernels.
    """

    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._worked = False
        self._last_activity = -math.inf
        self._spun_at = math.inf  # the end of the previous turn, if it then spun
        self._crowded_until = -math.inf

    def note_activity(self) -> None:
        """Something has happened, and so more is about to."""
        self._worked = True

    def rest(self, activity: Activity, *, fenced: bool) -> float:
        """End a turn, perhaps with a short sleep, and return how long to wait for a message.

        Args:
            activity: What the turn found.
            fenced: Whether a command waits for the GPU.
        """
        now = time.monotonic()
        spun_at, self._spun_at = self._spun_at, math.inf
        worked, self._worked = self._worked or activity is Activity.WORKED, False
        if activity is Activity.DONE and not fenced:
            return TICK_SECONDS  # and leaves the GIL to whoever waited for the last request
        if worked:
            self._last_activity = now
            return 0
        if now - spun_at > DISPLACED_SECONDS:
            self._crowded_until = now + CROWDED_SECONDS
        crowded = now < self._crowded_until
        quiet = now - self._last_activity
        listening = activity is Activity.LISTENING
        expects_message = listening or quiet < LINGER_SECONDS
        if self._on_gpu and not crowded and quiet < SPIN_SECONDS:
            self._spun_at = now
        elif activity is Activity.WAITING or (expects_message and not crowded):
            time.sleep(BUSY_SECONDS)
        elif fenced:
            time.sleep(FENCE_SECONDS)  # a wait for a message is rounded up to a millisecond
        else:
            return LISTEN_SECONDS if listening else TICK_SECONDS
        return 0
