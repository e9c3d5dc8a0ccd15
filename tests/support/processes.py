"""Looks at a server's child processes."""

import psutil

from tests.support.waiting import wait_until


def descendants(server):
    """Those that are running, the oldest first."""
    found = psutil.Process(server.process.pid).children(recursive=True)
    running = [process for process in found if not has_ended(process)]
    return sorted(running, key=lambda process: (process.create_time(), process.pid))


def only_child(server):
    """Waits until the template has stopped, and has left one worker."""

    def alone():
        found = descendants(server)
        is_alone = len(found) == 1 and found[0].ppid() == server.process.pid
        return found[0] if is_alone else None

    return wait_until(alone)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_tensorflow(process):
    return any("tensorflow" in mapping.path for mapping in process.memory_maps())
