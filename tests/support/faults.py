"""Stand-ins for a converter that fails."""

import os
import signal


def crash(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(*arguments):
    os.kill(os.getpid(), signal.SIGSTOP)
