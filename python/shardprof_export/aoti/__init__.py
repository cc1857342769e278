"""Makes layers for AOTInductor: exports a model, cuts its graph, and compiles each distinct layer.

A layer's graph takes its weights as arguments, so one compiled package serves all the layers that
do the same. docs/formats.md describes a layer's file.
"""
