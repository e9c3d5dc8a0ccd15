"""Engines run a model's trunk and head; they hold none of the maths.

`base`, `registry`, `cache`, `litert` and `worker` need no TensorFlow, so the server imports them.
`program`, `functions`, `reference` and `xla` run in the compiler and the worker.
"""
