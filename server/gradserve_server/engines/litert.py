"""The LiteRT engine: the trunk, and the head too where that converts and agrees with TensorFlow's."""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import loky
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from gradserve.results import Array
from gradserve_server import metrics, runtime
from gradserve_server.engines import cache
from gradserve_server.engines.conversion import Unconvertible, convert
from gradserve_server.engines.functions import PlainGraph
from gradserve_server.engines.program import (
    VIEWS,
    Cut,
    Executable,
    Program,
    best_seconds,
    heads_agree,
    questions_spec,
    sample_questions,
    specs_of,
)
from gradserve_server.flattening import flatten

_WORTH_THREADS_SECONDS = 0.002
_WORTH_A_FILE_BYTES = 2**22
_REFUSED = b"refused:"


class Model:
    """An interpreter, with its tensors' indices looked up once. It serves one caller at a time."""

    def __init__(self, content: bytes, threads: int) -> None:
        self._interpreter = _load(content, threads)
        self._inputs = [details["index"] for details in self._interpreter.get_input_details()]
        self._outputs = [details["index"] for details in self._interpreter.get_output_details()]
        self._lock = threading.Lock()

    def run(self, arguments: Sequence[Array], skipped_outputs: int = 0) -> list[Array]:
        with self._lock:
            for index, argument in zip(self._inputs, arguments, strict=True):
                self._interpreter.set_tensor(index, argument)
            self._interpreter.invoke()
            return [self._interpreter.get_tensor(index) for index in self._outputs[: -skipped_outputs or None]]

    def head(self, cut: Cut, questions: Array, views: bool) -> list[Any]:
        return self.run([*cut, questions], 0 if views else VIEWS)


def _load(content: bytes, threads: int) -> Interpreter:
    """XNNPACK copies the weights as it packs them. From a file, the originals can then leave memory."""
    if len(content) > _WORTH_A_FILE_BYTES:
        with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=cache.folder(), suffix=".entry") as file:
            file.write(content)
            file.flush()
            (interpreter := Interpreter(file.name, num_threads=threads)).allocate_tensors()
            runtime.release_mapped_pages(Path(file.name))
            return interpreter
    (interpreter := Interpreter(model_content=content, num_threads=threads)).allocate_tensors()
    return interpreter


def build(program: Program, plain: PlainGraph, probe: list[Array]) -> Executable:
    """Builds for the shapes of `probe`, batch axis included."""
    halves, batch = program.halves, len(probe[0])
    trunk = _fastest(_converted(program, "trunk", lambda *inputs: halves.trunk(inputs), specs_of(probe)), probe)
    cut = trunk.run(probe)
    with contextlib.suppress(Unconvertible, RuntimeError, ValueError):
        signature = [*specs_of(cut), questions_spec(batch)]
        content = _converted(program, "head", lambda *inputs: halves.head(inputs[:-1], inputs[-1]), signature)
        head = _fastest(content, [*cut, sample_questions(batch)])
        if heads_agree(head.head, plain.head, cut, batch):
            return Executable(trunk.run, head.head, may_wait=False)
    return Executable(trunk.run, plain.head)


def _converted(program: Program, part: str, body: Callable[..., Any], signature: list[tf.TensorSpec]) -> bytes:
    key = (program.key, part, signature)
    if (content := cache.read(*key)) is None:
        function = tf.function(body, autograph=False).get_concrete_function(*signature)
        try:
            content = convert(flatten(function, program.device), signature)
        except Unconvertible as error:
            content = _REFUSED + str(error).encode()
        cache.write(content, *key)
    if content.startswith(_REFUSED):
        raise Unconvertible(content.removeprefix(_REFUSED).decode())
    metrics.COMPILATIONS.labels(program.model, "litert").inc()
    return content


def _fastest(content: bytes, arguments: list[Array]) -> Model:
    parallel = Model(content, loky.cpu_count())
    if (seconds := best_seconds(lambda: parallel.run(arguments))) > _WORTH_THREADS_SECONDS:
        return parallel
    # In a server the other cores are busy with the transport, so threads must win clearly.
    serial = Model(content, 1)
    return serial if best_seconds(lambda: serial.run(arguments)) < 1.5 * seconds + 0.0001 else parallel
