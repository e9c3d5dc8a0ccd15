"""The server's child processes, which are the only ones with TensorFlow in them.

A template imports TensorFlow once. Each compiler and each worker is a copy of it.
"""

import contextlib
import functools
import logging
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gradserve_server import allocator, metrics
from gradserve_server.engines import cache
from gradserve_server.errors import cause
from gradserve_server.processes.children import Template
from gradserve_server.processes.residents import ChildDied, Host
from gradserve_server.request.model import Model

COMPILER_MODULE = "gradserve_server.compiler.process"
WORKER_MODULE = "gradserve_server.compiler.traced_model"
LOAD_SECONDS = 3600
"""Past this a load is taken to hang, and other models get their turn."""

log = logging.getLogger(__name__)


class Compiler(Host):
    """A process for one load."""

    def __init__(self, template: Template) -> None:
        super().__init__(functools.partial(template.copy, COMPILER_MODULE))
        descriptor = os.memfd_create("gradserve-crash")
        weakref.finalize(self, os.close, descriptor)
        self.crash_log = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        """Where the process leaves a traceback if it crashes."""


@dataclass
class _Tenancy:
    """Where a model's traced graph lives."""

    host: Host
    graph_entry: cache.Entry | None
    """Held open, so that a worker can read it whatever becomes of the cache."""
    deaths_seen: int


class Workers:
    """Starts child processes, brings back those that die, and stops those that nothing needs.

    Threads may share it.
    """

    def __init__(self) -> None:
        self._template = Template(cache.child_environment())
        self.shared = Host(functools.partial(self._template.copy, WORKER_MODULE))
        """The worker for all models whose graphs can leave their compiler."""
        self._hosts: list[weakref.ref[Host]] = [weakref.ref(self.shared)]
        self._tenants: list[tuple[weakref.ref[Model], _Tenancy]] = []
        self._lock = threading.Lock()

    def new_compiler(self) -> Compiler:
        compiler = Compiler(self._template)
        with self._lock:
            self._hosts.append(weakref.ref(compiler))
        return compiler

    def add(self, model: Model, host: Host, graph_entry: cache.Entry | None) -> None:
        with self._lock:
            self._tenants.append((weakref.ref(model), _Tenancy(host, graph_entry, host.deaths)))

    def tidy(self) -> None:
        """Call this now and then, and not during a load."""
        for model, tenancy in self._living_tenants():
            if tenancy.deaths_seen != tenancy.host.deaths:
                _warm_again(model, tenancy.host)
                tenancy.deaths_seen = tenancy.host.deaths
        self._report_gpu_memory()
        for host in self._running_hosts():
            host.tidy()
        self._template.rest()
        cache.remove_spare()

    def release_unloaded(self) -> None:
        """Gives the memory of models that are gone back to the system, in every process."""
        allocator.release_freed()
        for host in self._running_hosts():
            with contextlib.suppress(ChildDied):
                host.run("gradserve_server.allocator:release_freed")

    def stop(self) -> None:
        for host in self._running_hosts():
            host.stop()
        self._template.rest()

    def _living_tenants(self) -> Iterator[tuple[Model, _Tenancy]]:
        with self._lock:
            self._tenants = [(model, own) for model, own in self._tenants if model() is not None]
            tenants = list(self._tenants)
        for reference, tenancy in tenants:
            model = reference()
            if model is not None:
                yield model, tenancy

    def _running_hosts(self) -> list[Host]:
        with self._lock:
            hosts = [reference() for reference in self._hosts]
            self._hosts = [weakref.ref(host) for host in hosts if host]
        return [host for host in hosts if host and host.is_running]

    def _report_gpu_memory(self) -> None:
        hosts_by_device = defaultdict(set)
        for model, tenancy in self._living_tenants():
            if model.description.device.startswith("GPU") and tenancy.host.is_running:
                hosts_by_device[model.description.device].add(tenancy.host)
        for device, hosts in hosts_by_device.items():
            with contextlib.suppress(ChildDied):
                function = "gradserve_server.compiler.devices:memory_in_use"
                total = sum(host.run(function, device) for host in hosts)
                metrics.GPU_MEMORY.labels(device).set(total)


def _warm_again(model: Model, host: Host) -> None:
    """Brings a model back into a new worker. If that fails, its next request tries again."""
    log.warning("The TensorFlow worker of model %r died, and is started again.", model.name)
    timer = threading.Timer(LOAD_SECONDS, host.stop)
    timer.start()
    try:
        model.warm()
    except Exception as error:
        log.error("Model %r did not come back in its worker: %s", model.name, cause(error))
    finally:
        timer.cancel()
