"""Sends from NumPy's arrays, and goes on importing modules meanwhile."""

import ctypes
import sys

import numpy

probe = ctypes.CDLL(sys.argv[1])
matrix = numpy.ones((300, 300))
for array in (matrix, matrix @ matrix, numpy.zeros(2000)):
    assert probe.probe_is_cached(ctypes.c_void_p(array.ctypes.data))

import sqlite3  # noqa: F401
import ssl  # noqa: F401

probe.probe_end_with_hits(ctypes.c_void_p(matrix.ctypes.data))
