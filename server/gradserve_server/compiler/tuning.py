"""Chooses the engine and the batch sizes for one program at one input shape."""

import logging
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace

import loky
import numpy as np

from gradserve.results import Array
from gradserve_server.compiler.lowering.conversion import Unconvertible
from gradserve_server.engines import cache, litert, xla
from gradserve_server.engines.base import (
    Executable,
    Program,
    best_seconds,
    difference,
    sample_questions,
    weight_count,
)
from gradserve_server.engines.reference import PlainGraph
from gradserve_server.errors import LoadError, cause

ENGINES: dict[str, Callable[[Program, PlainGraph, list[Array]], Executable]] = {
    "graph": lambda program, plain, probe: plain.executable,
    "xla": xla.build,
    "litert": litert.build,
}
# Rounding alone moves an untrained deep network's activations by 2e-4 of their maximum.
_TOLERANCE = 1e-3
_CPU_BATCH_SIZES = (4, 16)
_GPU_BATCH_SIZES = (8, 64)
# A CPU run longer than this keeps the cores busy already, so a batch would only add latency.
_WORTH_BATCHING_SECONDS = 0.002
# What Python spends around a run, and so what each run saved is worth beyond the engine's own time.
RUN_OVERHEAD_SECONDS = 0.00005
_MIN_BATCH_GAIN = 1.15
_REMATCHES = 8
# On a CPU, XLA must win clearly, since what it compiles is never freed. On a GPU it wins whenever it works.
_XLA_HANDICAP = 1.5
_LARGE_WEIGHT_COUNT = 2_000_000
_COPIED_WEIGHT_COUNT = 40_000_000

Probe = Callable[[int], list[Array]]
"""Makes a batch of that many plausible samples."""

# A retrained model keeps its architecture's winner, if that still agrees with the plain graph. A race beside live
# traffic would be unfair.
_winners: dict[tuple[str, str], str] = {}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    engine: str
    executable: Executable | None = None
    seconds: float = math.inf
    difference: float = math.nan
    """From the plain graph's activations and outputs, relative to their largest values."""
    failure: str = ""
    may_succeed_later: bool = False


@dataclass(frozen=True)
class SideBySide:
    """Copies of an engine with a share of the cores each. Each is slower, but under load they waste less time."""

    executable: Executable
    copies: int
    worth_from: int
    """The number of samples at hand from which the copies finish sooner."""


@dataclass(frozen=True)
class Choice:
    engine: str
    executables: dict[int, Executable]
    seconds: dict[int, float]
    """The time of one run at each batch size."""
    side_by_side: SideBySide | None = None

    @property
    def width(self) -> int:
        """The most samples that it works on at once."""
        return max(*self.seconds, self.side_by_side.copies if self.side_by_side else 1)

    def batch_size_for(self, waiting: int) -> int:
        """The size with the least time per real sample. Padding can be cheaper than several small runs."""
        return min(self.seconds, key=lambda size: self.seconds[size] / min(size, waiting))


def is_accelerator(device: str) -> bool:
    return not device.startswith("CPU")


def engines_for(device: str) -> list[str]:
    return ["graph", "xla"] if is_accelerator(device) else list(ENGINES)


def choose(
    program: Program, plain: PlainGraph, probe: Probe, *, pinned: str | None, batching: bool
) -> Choice:
    engine, executable = _winner(program, plain, probe(1), pinned)
    choice = Choice(
        engine, {1: executable}, {1: _seconds(executable, probe(1)) + RUN_OVERHEAD_SECONDS}
    )
    on_cpu = not is_accelerator(program.device)
    for size in (_CPU_BATCH_SIZES if on_cpu else _GPU_BATCH_SIZES) if batching else ():
        if on_cpu and max(choice.seconds.values()) > _WORTH_BATCHING_SECONDS:
            break
        if not _add_batch_size(choice, program, plain, probe(size)):
            break
    if batching and engine == "litert" and choice.seconds[1] > _WORTH_BATCHING_SECONDS:
        return replace(
            choice, side_by_side=_side_by_side(program, plain, probe(1), choice.seconds[1])
        )
    return choice


def run_trials(
    program: Program, plain: PlainGraph, probe: list[Array], engines: list[str]
) -> list[Trial]:
    expected = _comparable(plain.executable, probe)
    trials = []
    for engine in engines:
        try:
            executable = ENGINES[engine](program, plain, probe)
            error = difference(_comparable(executable, probe), expected)
            if error > _TOLERANCE:
                trials.append(
                    Trial(engine, difference=error, failure="it disagrees with the plain graph")
                )
            else:
                trials.append(Trial(engine, executable, _seconds(executable, probe), error))
        except Exception as error:  # Whatever stops an engine costs that engine alone.
            passing = engine == "litert" and not isinstance(error, Unconvertible)
            trials.append(Trial(engine, failure=cause(error), may_succeed_later=passing))
    return trials


def _winner(
    program: Program, plain: PlainGraph, probe: list[Array], pinned: str | None
) -> tuple[str, Executable]:
    engines = [pinned] if pinned else engines_for(program.device)
    setting = repr(([array.shape for array in probe], engines, program.device, _machine()))
    if remembered := cache.read(program.key, setting):
        try:
            executable = ENGINES[engine := remembered.decode()](program, plain, probe)
            _winners[program.structure, setting] = engine
            return engine, executable
        except Exception as error:
            log.warning(
                "Model %r: the last winner no longer builds (%s).", program.model, cause(error)
            )

    favourite = _winners.get((program.structure, setting))
    trials = run_trials(program, plain, probe, [favourite]) if favourite else []
    if not trials or trials[0].failure:
        trials += _race(
            program, plain, probe, [engine for engine in engines if engine != favourite]
        )
    for trial in trials:
        outcome = trial.failure or f"{trial.seconds * 1000:.2f} ms"
        log.info("Model %r on %s: %s", program.model, trial.engine, outcome)
    xla_factor = 0 if is_accelerator(program.device) else _XLA_HANDICAP
    winner = min(
        trials,
        key=lambda one: (
            bool(one.failure),
            one.seconds * (xla_factor if one.engine == "xla" else 1),
        ),
    )
    if winner.executable is None:
        raise LoadError(
            f"The engine {winner.engine!r} cannot run it: {winner.failure}. Leave `engine` unset."
        )
    if not any(trial.may_succeed_later for trial in trials):
        _winners[program.structure, setting] = winner.engine
        # Where LiteRT lost a slow race, the machine was probably busy. So the next start races again.
        beaten = any(
            trial.engine == "litert" and trial.executable and trial is not winner
            for trial in trials
        )
        if not (beaten and winner.seconds > _WORTH_BATCHING_SECONDS):
            cache.write(winner.engine.encode(), program.key, setting)
    return winner.engine, winner.executable


def _race(
    program: Program, plain: PlainGraph, probe: list[Array], engines: list[str]
) -> list[Trial]:
    """XLA wins by saving dispatches. So a large network that LiteRT leads on is spared its time and memory."""
    trials = _rematched(
        run_trials(program, plain, probe, [one for one in engines if one != "xla"]), probe
    )
    leader = min(trials, key=lambda trial: trial.seconds, default=None)
    is_large = weight_count(program.halves.weights) > _LARGE_WEIGHT_COUNT
    if "xla" not in engines or (
        is_large and leader and leader.engine == "litert" and leader.executable
    ):
        return trials
    return _rematched(trials + run_trials(program, plain, probe, ["xla"]), probe)


def _rematched(trials: list[Trial], probe: list[Array]) -> list[Trial]:
    """LiteRT's threads move in step, so a busy core hurts it most. If it lost a slow race, all run again in turns."""
    timed = {trial.engine: trial for trial in trials if trial.executable}
    for _ in range(_REMATCHES if "litert" in timed else 0):
        leader = min(timed.values(), key=lambda trial: trial.seconds)
        if leader.engine == "litert" or leader.seconds < _WORTH_BATCHING_SECONDS:
            break
        for trial in (timed["litert"], leader):
            assert trial.executable
            timed[trial.engine] = replace(
                trial, seconds=min(trial.seconds, _seconds(trial.executable, probe))
            )
    return [timed.get(trial.engine, trial) for trial in trials]


def _add_batch_size(
    choice: Choice, program: Program, plain: PlainGraph, probe: list[Array]
) -> bool:
    """Keeps a size only if it is faster, and if no sample's answer depends on the others."""
    size = len(probe[0])
    try:
        executable = ENGINES[choice.engine](program, plain, probe)
        together = [executable.answer(probe, sample_questions(size, sign)) for sign in (1, -1)]
    except Exception as error:
        log.info("Model %r does not run at batch size %d: %s", program.model, size, cause(error))
        return False
    for row in (0, size - 1):
        sample = [array[row : row + 1] for array in probe]
        alone = [
            choice.executables[1].answer(sample, sample_questions(1, sign)) for sign in (1, -1)
        ]
        batched = [
            np.stack([one[row : row + 1] for one in pair]) for pair in zip(*together, strict=True)
        ]
        if difference(batched, [np.stack(pair) for pair in zip(*alone, strict=True)]) > 5e-5:
            return False
    seconds = _seconds(executable, probe) + RUN_OVERHEAD_SECONDS
    largest = max(choice.seconds)
    if seconds / size * _MIN_BATCH_GAIN > choice.seconds[largest] / largest:
        return False
    choice.executables[size], choice.seconds[size] = executable, seconds
    return True


def _side_by_side(
    program: Program, plain: PlainGraph, probe: list[Array], seconds: float
) -> SideBySide | None:
    """Each copy packs its own weights, so a large network gets none."""
    cores, most = (
        loky.cpu_count(),
        _COPIED_WEIGHT_COUNT // max(weight_count(program.halves.weights), 1),
    )
    threads = math.ceil(cores / max(most, 1))
    if (copies := cores // threads) < 2:
        return None
    try:
        executable = litert.build(program, plain, probe, copies)
    except Exception as error:
        log.info("Model %r does not run side by side: %s", program.model, cause(error))
        return None
    worth_from = max(math.ceil(_seconds(executable, probe) / seconds), 2)
    return SideBySide(executable, copies, min(worth_from, copies))


def _comparable(executable: Executable, probe: list[Array]) -> list[Array]:
    """The cut and the outputs. Maps are left out: behind a deep head, rounding flips ReLUs and moves them."""
    return [*executable.trunk(probe), *executable.answer(probe, sample_questions(1))[3:]]


def _seconds(executable: Executable, probe: list[Array]) -> float:
    questions = sample_questions(len(probe[0]))
    return best_seconds(lambda: executable.answer(probe, questions))


def _machine() -> tuple[object, ...]:
    return platform.machine(), loky.cpu_count(), np.show_config("dicts")["SIMD Extensions"]
