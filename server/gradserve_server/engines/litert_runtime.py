"""Runs a converted model through LiteRT's C API, without TensorFlow.

Neither of LiteRT's Python classes suits a server: `Interpreter` has no weight cache, and
`CompiledModel` holds the GIL while it runs. ctypes releases the GIL for every call.

The declarations follow the headers in `litert/c/` of LiteRT 2.4. They change between minor
versions, and a wrong one corrupts memory, so any other version is refused.
"""

import contextlib
import ctypes
import functools
import logging
import math
import os
import sys
import uuid
import weakref
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import ai_edge_litert
import numpy as np

from gradserve.results import Array

_log = logging.getLogger(__name__)

_SUPPORTED_VERSION = "2.4."

# Values of the headers' enumerations.
_CPU = 1
_INTEGER = 2
_ACCELERATORS_TO_REGISTER = 24
_LEAST_SEVERITY_LOGGED = 25
_SILENT = 4
_KEEP_ERRORS_IN_A_BUFFER = 2
_DTYPES = {
    1: "float32",
    2: "int32",
    3: "uint8",
    4: "int64",
    6: "bool",
    7: "int16",
    8: "complex64",
    9: "int8",
    10: "float16",
    11: "float64",
    12: "complex128",
    13: "uint64",
    16: "uint32",
    17: "uint16",
}

# LiteRT wants tensors aligned to this many bytes, and XNNPACK may read a little past their end.
_ALIGNMENT = 64


class _EnvironmentOption(ctypes.Structure):
    """A `LiteRtEnvOption` whose value is an integer."""

    _fields_ = (("tag", c_int), ("padding", c_int), ("type", c_int), ("value", ctypes.c_int64))


class _TensorType(ctypes.Structure):
    """A `LiteRtRankedTensorType`."""

    _fields_ = (
        ("element_type", c_int),
        ("rank", ctypes.c_uint, 7),
        ("has_strides", ctypes.c_uint, 1),
        ("dimensions", ctypes.c_int32 * 8),
        ("strides", ctypes.c_uint32 * 8),
    )


# LiteRT's objects are opaque pointers. A function that makes or finds one fills its last argument.
_Handle = c_void_p
_Handles = POINTER(_Handle)
_ARGUMENT_TYPES: dict[str, list[Any]] = {
    "LiteRtCreateEnvironment": [c_int, POINTER(_EnvironmentOption), _Handles],
    "LiteRtCreateModelFromFile": [_Handle, c_char_p, _Handles],
    "LiteRtGetModelSubgraph": [_Handle, c_size_t, _Handles],
    "LiteRtGetNumSubgraphInputs": [_Handle, POINTER(c_size_t)],
    "LiteRtGetNumSubgraphOutputs": [_Handle, POINTER(c_size_t)],
    "LiteRtGetSubgraphInput": [_Handle, c_size_t, _Handles],
    "LiteRtGetSubgraphOutput": [_Handle, c_size_t, _Handles],
    "LiteRtGetRankedTensorType": [_Handle, POINTER(_TensorType)],
    "LiteRtCreateOptions": [_Handles],
    "LiteRtSetOptionsHardwareAccelerators": [_Handle, c_int],
    "LiteRtCreateOpaqueOptions": [c_char_p, c_void_p, c_void_p, _Handles],
    "LiteRtAddOpaqueOptions": [_Handle, _Handle],
    "LiteRtCreateCompiledModel": [_Handle, _Handle, _Handle, _Handles],
    "LiteRtCreateTensorBufferFromHostMemory": [
        POINTER(_TensorType),
        c_void_p,
        c_size_t,
        c_void_p,
        _Handles,
    ],
    "LiteRtRunCompiledModel": [_Handle, c_size_t, c_size_t, _Handles, c_size_t, _Handles],
    "LiteRtCompiledModelGetErrorMessages": [_Handle, POINTER(c_char_p)],
    "LiteRtCompiledModelClearErrors": [_Handle],
    "LiteRtDestroyTensorBuffer": [_Handle],
    "LiteRtDestroyCompiledModel": [_Handle],
    "LiteRtDestroyOptions": [_Handle],
    "LiteRtDestroyModel": [_Handle],
    "LiteRtDestroyEnvironment": [_Handle],
}

_libc = ctypes.CDLL(None)
_libc.strdup.restype = c_void_p


class _Buffer(NamedTuple):
    """The memory of an input or output, as NumPy and as LiteRT know it."""

    array: Array
    handle: _Handle


class Network:
    """A converted model, ready to run on the CPU for one caller at a time.

    Networks that are given the same `packed_weights` share that memory. Where the C API cannot
    serve a model, `Interpreter` does, with the same results but weights of its own.
    """

    def __init__(self, model: Path, packed_weights: Path, threads: int) -> None:
        """Loads a .tflite file. Both files may be deleted once this returns.

        `packed_weights` is XNNPACK's weight cache for this model. It is filled if it is missing,
        and otherwise only read.
        """
        _library()  # A wrong version is an error, and no reason to use the interpreter.
        self._threads = threads
        self._has_run = False
        # The first run may need the file again, when it has no name any more.
        self._model_file = model.open("rb")
        weakref.finalize(self, self._model_file.close)
        self._runner: _CompiledModel | _InterpretedModel
        try:
            self._runner = _CompiledModel(model, packed_weights, threads)
        except RuntimeError as error:
            _log.info("%s runs without a weight cache: %s", model.name, error)
            self._runner = _InterpretedModel(model, threads)

    def run(self, arguments: Sequence[Array], count: int | None = None) -> list[Array]:
        """Returns copies of the outputs, or of the first `count`, in the model's own order.

        Raises ValueError if the arguments do not fit the inputs, and RuntimeError if an op fails.
        """
        if self._has_run:
            return self._runner.run(arguments, count)
        outputs = self._first_run(arguments, count)
        self._has_run = True
        self._model_file.close()
        return outputs

    def _first_run(self, arguments: Sequence[Array], count: int | None) -> list[Array]:
        """Runs, and changes to the interpreter if only that can deliver the outputs.

        Some ops, such as a loop whose body has tensors of varying size, move their outputs to
        memory of their own. The C API then reports success once, leaving our buffers unwritten,
        and fails ever after. So it is believed only if it succeeds twice.
        """
        if isinstance(self._runner, _InterpretedModel):
            return self._runner.run(arguments, count)
        with contextlib.suppress(RuntimeError):
            self._runner.run(arguments, count=0)
            return self._runner.run(arguments, count)
        model = Path(f"/dev/fd/{self._model_file.fileno()}")
        interpreted = _InterpretedModel(model, self._threads)
        outputs = interpreted.run(arguments, count)  # Raises if the arguments were at fault.
        _log.info("%s runs without a weight cache: an op moves its outputs.", self._model_file.name)
        self._runner = interpreted
        return outputs


class _InterpretedModel:
    """A model in LiteRT's `Interpreter`, which finds its outputs wherever an op has put them."""

    def __init__(self, model: Path, threads: int) -> None:
        # Imported late, because it loads a second copy of the runtime that few models need.
        from ai_edge_litert.interpreter import Interpreter

        self._interpreter = Interpreter(str(model), num_threads=threads)
        self._interpreter.allocate_tensors()
        self._inputs = [details["index"] for details in self._interpreter.get_input_details()]
        self._outputs = [details["index"] for details in self._interpreter.get_output_details()]
        self._earlier_errors = ""

    def run(self, arguments: Sequence[Array], count: int | None) -> list[Array]:
        for index, argument in zip(self._inputs, arguments, strict=True):
            self._interpreter.set_tensor(index, argument)
        try:
            self._interpreter.invoke()
        except RuntimeError as error:
            # The message starts with all earlier failures, which were other callers'.
            message = str(error).removeprefix(self._earlier_errors) or str(error)
            self._earlier_errors = str(error)
            raise RuntimeError(message) from None
        return [self._interpreter.get_tensor(index) for index in self._outputs[:count]]


class _CompiledModel:
    """A model in LiteRT's C API, with a buffer for each input and output."""

    def __init__(self, model: Path, packed_weights: Path, threads: int) -> None:
        self._cleanup = contextlib.ExitStack()
        # At exit, another thread may still be running the network.
        weakref.finalize(self, self._cleanup.close).atexit = False

        environment = self._own(_create_environment(), "LiteRtDestroyEnvironment")
        graph = _get("LiteRtCreateModelFromFile", environment, os.fsencode(model))
        self._own(graph, "LiteRtDestroyModel")

        with _weight_cache(packed_weights) as descriptor:
            options = self._own(_create_options(descriptor, threads), "LiteRtDestroyOptions")
            self._compiled = _get("LiteRtCreateCompiledModel", environment, graph, options)
            self._own(self._compiled, "LiteRtDestroyCompiledModel")

        # LiteRT keeps one address for a tensor, even if it is listed twice, so it gets one buffer.
        subgraph = _get("LiteRtGetModelSubgraph", graph, 0)
        inputs = _tensors(subgraph, "Input")
        outputs = _tensors(subgraph, "Output")
        buffers = {tensor: self._create_buffer(tensor) for tensor in {*inputs, *outputs}}
        self._inputs = [buffers[tensor].array for tensor in inputs]
        self._outputs = [buffers[tensor].array for tensor in outputs]

        self._invoke = functools.partial(
            _library().LiteRtRunCompiledModel,
            self._compiled,
            c_size_t(0),  # The model's only signature.
            c_size_t(len(inputs)),
            (_Handle * len(inputs))(*(buffers[tensor].handle for tensor in inputs)),
            c_size_t(len(outputs)),
            (_Handle * len(outputs))(*(buffers[tensor].handle for tensor in outputs)),
        )

    def run(self, arguments: Sequence[Array], count: int | None) -> list[Array]:
        for buffer, argument in zip(self._inputs, arguments, strict=True):
            if argument.shape != buffer.shape or argument.dtype != buffer.dtype:
                raise ValueError(
                    f"The network takes {buffer.dtype} {buffer.shape} "
                    f"but got {argument.dtype} {argument.shape}."
                )
            buffer[...] = argument
        status = self._invoke()
        if status:
            raise RuntimeError(self._take_errors() or f"LiteRT failed with status {status}.")
        return [buffer.copy() for buffer in self._outputs[:count]]

    def _own(self, handle: _Handle, destructor: str) -> _Handle:
        """Destroys `handle` when this model is dropped, before anything that was made earlier."""
        self._cleanup.callback(getattr(_library(), destructor), handle)
        return handle

    def _create_buffer(self, tensor: int) -> _Buffer:
        tensor_type = _TensorType()
        _call("LiteRtGetRankedTensorType", tensor, byref(tensor_type))
        array = _aligned_array(tensor_type)
        handle = _get(
            "LiteRtCreateTensorBufferFromHostMemory",
            byref(tensor_type),
            array.ctypes.data,
            array.nbytes,
            None,  # NumPy frees the memory.
        )
        return _Buffer(array, self._own(handle, "LiteRtDestroyTensorBuffer"))

    def _take_errors(self) -> str:
        """Returns what LiteRT has reported, and clears it so that no later caller sees it."""
        message = c_char_p()
        _call("LiteRtCompiledModelGetErrorMessages", self._compiled, byref(message))
        text = (message.value or b"").decode(errors="replace")
        _libc.free(message)
        _call("LiteRtCompiledModelClearErrors", self._compiled)
        return text.strip()


@functools.cache
def _library() -> ctypes.CDLL:
    version = ai_edge_litert.__version__
    if not version.startswith(_SUPPORTED_VERSION):
        raise RuntimeError(
            f"ai-edge-litert {version} is installed, but gradserve needs {_SUPPORTED_VERSION}x."
        )
    name = "libLiteRt.dylib" if sys.platform == "darwin" else "libLiteRt.so"
    library = ctypes.CDLL(str(Path(ai_edge_litert.__file__).with_name(name)))
    for function, argument_types in _ARGUMENT_TYPES.items():
        getattr(library, function).argtypes = argument_types
    return library


def _call(function: str, *arguments: Any) -> None:
    """Calls a function that returns a `LiteRtStatus`, and raises RuntimeError if it fails."""
    status = getattr(_library(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with status {status}.")


def _get(function: str, *arguments: Any) -> _Handle:
    """Calls a function that makes or finds an object, and returns the object."""
    handle = _Handle()
    _call(function, *arguments, byref(handle))
    return handle


def _create_environment() -> _Handle:
    """Returns an environment that logs nothing and looks for no accelerator but the CPU."""
    options = (_EnvironmentOption * 2)(
        _EnvironmentOption(tag=_LEAST_SEVERITY_LOGGED, type=_INTEGER, value=_SILENT),
        _EnvironmentOption(tag=_ACCELERATORS_TO_REGISTER, type=_INTEGER, value=_CPU),
    )
    return _get("LiteRtCreateEnvironment", len(options), options)


def _create_options(weight_cache: int, threads: int) -> _Handle:
    """Returns the options for compiling. Each part of LiteRT takes its own as TOML."""
    sections = {
        b"cpu_options": f"num_threads = {threads}\nweight_cache_file_descriptor = {weight_cache}\n",
        b"runtime_options_string": f"error_reporter_mode = {_KEEP_ERRORS_IN_A_BUFFER}\n",
    }
    options = _get("LiteRtCreateOptions")
    _call("LiteRtSetOptionsHardwareAccelerators", options, _CPU)
    for name, text in sections.items():
        # `options` owns the section, which frees its copy of the text.
        section = _get("LiteRtCreateOpaqueOptions", name, _libc.strdup(text.encode()), _libc.free)
        _call("LiteRtAddOpaqueOptions", options, section)
    return options


@contextlib.contextmanager
def _weight_cache(path: Path) -> Iterator[int]:
    """Yields a file descriptor from which XNNPACK reads packed weights, or to which it writes them.

    Given a path, XNNPACK would rewrite a file that it dislikes while other networks have it mapped.
    So a file that exists is opened read-only, and a new one gets its name only once it is complete.
    XNNPACK closes the descriptor.
    """
    if path.exists():
        with path.open("rb") as file:
            yield os.dup(file.fileno())
        return
    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with unfinished.open("x+b") as file:
            yield os.dup(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _tensors(subgraph: _Handle, side: str) -> list[int]:
    """Returns the addresses of a subgraph's tensors on one side: "Input" or "Output"."""
    count = c_size_t()
    _call(f"LiteRtGetNumSubgraph{side}s", subgraph, byref(count))
    handles = [_get(f"LiteRtGetSubgraph{side}", subgraph, index) for index in range(count.value)]
    return [handle.value or 0 for handle in handles]


def _aligned_array(tensor_type: _TensorType) -> Array:
    """Returns zeros of a tensor's shape and type, in memory that LiteRT can use in place."""
    shape = tuple(tensor_type.dimensions[: tensor_type.rank])
    if any(length < 0 for length in shape):
        raise RuntimeError(f"A tensor has the open shape {shape}.")
    if tensor_type.element_type not in _DTYPES:
        raise RuntimeError(f"A tensor has the element type {tensor_type.element_type}.")
    dtype = np.dtype(_DTYPES[tensor_type.element_type])
    memory = np.zeros(math.prod(shape) * dtype.itemsize + 2 * _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)
