"""Cuts a model's own Python into layers, and runs them in a worker.

A layer is a stretch of the model's `forward`, from one call of a module to a later one. To run it,
that `forward` starts from its beginning, with the earlier modules returning zeros at once. At the
cut, the tensors that came from the layer before take the place of those zeros. docs/eager.md has
the method and its limits.
"""
