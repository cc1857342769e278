"""Exports a model that generates text, as one file for each layer.

Each layer's `forward` takes its input, the position of that input's first token, and the tensors of
its cache, to which it writes. docs/formats.md describes them.
"""
