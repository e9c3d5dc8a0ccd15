"""Stand-ins for a converter that fails."""

import os
import signal
import time


def crash(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(*arguments):
    time.sleep(3600)
