"""Run a command, and end it and all that it started when standard input closes.

Whoever holds the other end of that pipe cannot leave processes behind, even if it is killed.
This process must lead a process group of its own.
"""

import os
import signal
import subprocess
import sys
import threading

GRACE_SECONDS = 10  # for the command to tidy up after SIGTERM


def main(command: list[str]) -> None:
    """Run `command`. Once it has ended, kill this process group, this process included."""
    if os.getpgrp() != os.getpid():
        sys.exit("the watchdog must be started in a session of its own")
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def stop_at_end_of_input() -> None:
        os.read(0, 1)
        child.terminate()
        threading.Timer(GRACE_SECONDS, child.kill).start()

    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    child.wait()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
