"""Exports a model that generates text, as one file for each layer.

Each layer's `forward` takes its input, the position of that input's first token, and the tensors of
its cache, to which it writes. docs/formats.md describes them.

A decoder does not go through the worker's cutter, since a trace of the whole model would keep one
length. Each layer is traced by itself, with scripted attention. If the layers then differ from the
model, they are traced again with its own attention and masks.
"""
