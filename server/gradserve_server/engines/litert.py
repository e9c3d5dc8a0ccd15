"""The LiteRT engine: the trunk, and the head too where that converts and agrees with TensorFlow's."""

import contextlib
import math
import queue
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import loky
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from gradserve.results import Array
from gradserve_server import memory, metrics
from gradserve_server.compiler.graph.flattening import flatten
from gradserve_server.compiler.lowering.conversion import Unconvertible, convert
from gradserve_server.engines import cache
from gradserve_server.engines.base import (
    VIEWS,
    Cut,
    Executable,
    Program,
    best_seconds,
    heads_agree,
    questions_spec,
    sample_questions,
    specs_of,
    weight_count,
)
from gradserve_server.engines.reference import PlainGraph

_WORTH_THREADS_SECONDS, _WORTH_THREADS_BYTES = 0.002, 2**22
_WORTH_A_FILE_BYTES = 2**22
# Converting a head takes twenty times its size in memory, and a large one runs almost as fast in TensorFlow.
_MOST_HEAD_WEIGHTS = 2**25
_REFUSED = b"refused:"


class Model:
    """Interpreters of one converted model. Each serves one caller at a time."""

    def __init__(self, content: bytes, threads: int, copies: int = 1) -> None:
        self._free: queue.SimpleQueue[Interpreter] = queue.SimpleQueue()
        for interpreter in _load(content, threads, copies):
            self._free.put(interpreter)
        self._inputs = [details["index"] for details in interpreter.get_input_details()]
        self._outputs = [details["index"] for details in interpreter.get_output_details()]
        self._reported: dict[Interpreter, str] = {}

    def run(self, arguments: Sequence[Array], skipped_outputs: int = 0) -> list[Array]:
        interpreter = self._free.get()
        try:
            for index, argument in zip(self._inputs, arguments, strict=True):
                interpreter.set_tensor(index, argument)
            interpreter.invoke()
            return [
                interpreter.get_tensor(index) for index in self._outputs[: -skipped_outputs or None]
            ]
        except RuntimeError as error:
            # An interpreter's message starts with all of its earlier failures, which were other callers'.
            earlier = self._reported.get(interpreter, "")
            self._reported[interpreter] = str(error)
            raise RuntimeError(str(error).removeprefix(earlier) or str(error)) from None
        finally:
            self._free.put(interpreter)

    def head(self, cut: Cut, questions: Array, views: bool) -> list[Any]:
        return self.run([*cut, questions], 0 if views else VIEWS)


def _load(content: bytes, threads: int, copies: int) -> list[Interpreter]:
    """XNNPACK copies the weights as it packs them. From a file, the originals can then leave memory."""

    def allocated(**source: Any) -> Interpreter:
        (interpreter := Interpreter(**source, num_threads=threads)).allocate_tensors()
        return interpreter

    if len(content) > _WORTH_A_FILE_BYTES:
        with (
            contextlib.suppress(OSError),
            tempfile.NamedTemporaryFile(dir=cache.folder(), suffix=".entry") as file,
        ):
            file.write(content)
            file.flush()
            interpreters = [allocated(model_path=file.name) for _ in range(copies)]
            memory.release_mapped_pages(Path(file.name))
            return interpreters
    return [allocated(model_content=content) for _ in range(copies)]


def build(program: Program, plain: PlainGraph, probe: list[Array], copies: int = 1) -> Executable:
    """Builds for the shapes of `probe`, batch axis included. Several copies divide the cores between them."""

    def model(content: bytes, arguments: list[Array]) -> Model:
        return (
            _fastest(content, arguments)
            if copies == 1
            else Model(content, loky.cpu_count() // copies, copies)
        )

    halves, batch = program.halves, len(probe[0])
    content = _converted(
        program, program.trunk_key, lambda *inputs: halves.trunk(inputs), specs_of(probe)
    )
    trunk = model(content, probe)
    cut = trunk.run(probe)
    with contextlib.suppress(Unconvertible, RuntimeError, ValueError):
        signature = [*specs_of(cut), questions_spec(batch)]
        content = _converted(
            program,
            program.key,
            lambda *inputs: halves.head(inputs[:-1], inputs[-1]),
            signature,
            _MOST_HEAD_WEIGHTS,
        )
        head = model(content, [*cut, sample_questions(batch)])
        if heads_agree(head.head, plain.head, cut, batch):
            return Executable(trunk.run, head.head, may_wait=False)
    return Executable(trunk.run, plain.head)


def _converted(
    program: Program,
    key: str,
    body: Callable[..., Any],
    signature: list[tf.TensorSpec],
    most_weights: float = math.inf,
) -> bytes:
    if (content := cache.read(key, signature)) is None:
        function = tf.function(body, autograph=False).get_concrete_function(*signature)
        graph = flatten(function, program.device)
        try:
            if weight_count(graph.weights.values()) > most_weights:
                raise Unconvertible("it has too many weights")
            content = convert(graph, signature)
        except Unconvertible as error:
            content = _REFUSED + str(error).encode()
        cache.write(content, key, signature)
    if content.startswith(_REFUSED):
        raise Unconvertible(content.removeprefix(_REFUSED).decode())
    metrics.COMPILATIONS.labels(program.model, "litert").inc()
    return content


def _fastest(content: bytes, arguments: list[Array]) -> Model:
    parallel = Model(content, loky.cpu_count())
    # Timed alone, many weights would stay in the processor's cache. In service, each core fetches its share of them.
    if len(content) > _WORTH_THREADS_BYTES:
        return parallel
    if (seconds := best_seconds(lambda: parallel.run(arguments))) > _WORTH_THREADS_SECONDS:
        return parallel
    # In a server the other cores are busy with the transport, so threads must win clearly.
    serial = Model(content, 1)
    return (
        serial if best_seconds(lambda: serial.run(arguments)) < 1.5 * seconds + 0.0001 else parallel
    )
