"""Looks at a server's child processes."""

import psutil


def descendants(server):
    """Those that are running, the oldest first."""
    found = psutil.Process(server.process.pid).children(recursive=True)
    running = [process for process in found if not has_ended(process)]
    return sorted(running, key=lambda process: (process.create_time(), process.pid))


def newest_child(server):
    return descendants(server)[-1]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_tensorflow(process):
    return any("tensorflow" in mapping.path for mapping in process.memory_maps())
