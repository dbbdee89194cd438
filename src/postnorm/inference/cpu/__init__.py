"""The CPU engine, for float32 and int8. Nothing here imports torch or transformers.

kernels/ holds the model in Numba. It is compiled once, in a subprocess, to object code that library.py caches and
loads, so a process that only translates never imports Numba.
"""
