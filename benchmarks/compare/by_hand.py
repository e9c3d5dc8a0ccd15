"""What a team would write in TensorFlow: compiled functions, and a threaded gRPC server."""

import functools
from concurrent.futures import ThreadPoolExecutor

import cv2
import grpc
import keras
import numpy as np
import tensorflow as tf

from gradserve import wire
from gradserve.v1 import explain_pb2 as pb
from gradserve.v1 import explain_pb2_grpc

_servers = []
load = functools.cache(keras.saving.load_model)


@functools.cache
def explainer(path, layer, xla):
    """As fast as we know how to write it: a fixed shape, and a tape around the head alone."""
    model = load(path)
    cut = next(operation.output for operation in model.operations if operation.name == layer)
    trunk, head = keras.Model(model.input, cut), keras.Model(cut, model.output)
    size = model.input_shape[1:-1]

    @tf.function(input_signature=[tf.TensorSpec((1, *model.input_shape[1:]))], jit_compile=xla)
    def gradcam(batch):
        features = trunk(batch, training=False)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(features)
            logits = head(features, training=False)
            score = tf.reduce_max(logits)
        weights = tf.reduce_mean(
            tape.gradient(score, features), axis=range(1, len(size) + 1), keepdims=True
        )
        heat = tf.nn.relu(tf.reduce_sum(weights * features, axis=-1))[0]
        return tf.math.divide_no_nan(heat, tf.reduce_max(heat)), logits[0]

    concrete = gradcam.get_concrete_function()
    steps = (np.arange(size[0]) + 0.5) * cut.shape[1] / size[0] - 0.5

    def explain(sample):
        heat, logits = (result.numpy() for result in concrete(tf.constant(sample[None])))
        if len(size) == 1:
            return np.interp(steps, np.arange(len(heat)), heat).astype(np.float32), logits
        return cv2.resize(heat, size[::-1]), logits

    return explain


def gradcam_side(case, xla):
    explain = explainer(case["path"], case["layer"], xla)
    return lambda: explain(case["sample"])[0], case["stretched"]


def forward_side(case, xla):
    model, batch = load(case["path"]), case["sample"][None]
    function = tf.function(lambda batch: model(batch, training=False), jit_compile=xla)
    concrete = function.get_concrete_function(tf.TensorSpec(batch.shape))
    return lambda: concrete(tf.constant(batch)).numpy()[0], case["logits"]


SIDES = {
    "tf.function": functools.partial(gradcam_side, xla=False),
    "tf.function, XLA": functools.partial(gradcam_side, xla=True),
    "forward pass": functools.partial(forward_side, xla=False),
    "forward pass, XLA": functools.partial(forward_side, xla=True),
}


class PlainService(explain_pb2_grpc.ExplainServiceServicer):
    def __init__(self, explain):
        self._explain = explain

    def Explain(self, request, context):
        self._answer(request, response := pb.ExplainResponse())
        return response

    def ExplainStream(self, messages, context):
        for message in messages:
            reply = pb.ExplainStreamResponse()
            self._answer(message.request, reply.response)
            yield reply

    def _answer(self, request, response):
        heat, logits = self._explain(wire.read_tensor(request.inputs[0].tensor))
        target = int(logits.argmax())
        explanation = response.explanations.add(predicted=target)
        wire.write_tensor(heat, explanation.maps.add(target=target, score=logits[target]).heatmap)
        wire.write_tensor(logits, explanation.outputs.add().tensor)


def serve(case, xla, threads):
    """Starts a warm server that lives as long as the worker, and returns its address."""
    explain = explainer(case["path"], case["layer"], xla)
    explain(case["sample"])
    _servers.append(server := grpc.server(ThreadPoolExecutor(threads)))
    explain_pb2_grpc.add_ExplainServiceServicer_to_server(PlainService(explain), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return f"127.0.0.1:{port}"
