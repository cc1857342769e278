"""Makes layers for AOTInductor: exports a model, cuts its graph, and compiles each distinct layer.

A layer's graph takes its weights as arguments, so one compiled package serves all the layers that
do the same, and compiling needs no weights. docs/formats.md describes a layer's file.

The graph is cut here because only Python can read it. The worker still chooses the cuts, from an
outline, so that one set of rules serves every runtime.
"""
