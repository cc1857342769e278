"""Cuts a model's own Python into layers, and runs them in a worker.

A layer is a stretch of the model's `forward`, from one call of a module to a later one. To run it,
that `forward` starts from its beginning, with the earlier modules returning zeros at once. At the
cut, the tensors that came from the layer before take the place of those zeros, and at the next cut
the pass ends. So each stage makes its own masks and positions.

To find what crosses a cut, the export watches a few short passes, and notes which tensors are still
in use there, and under which variables. docs/eager.md has the limits.
"""
