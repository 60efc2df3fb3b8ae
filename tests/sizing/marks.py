"""Marks that skip a test where its compiler is not installed."""

import importlib.util
import os

import pytest

from learners.sizing import compiler

_is_gpu_required = bool(os.environ.get("LEARNERS_REQUIRE_GPU_COMPILER"))  # scripts/tools/with_gpu_compiler.py sets it

needs_gpu = pytest.mark.skipif(not (compiler.has_gpu_plugin() or _is_gpu_required), reason="needs the `gpu` extra")
needs_tpu = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the `tpu` extra")
loads_libtpu = pytest.mark.xdist_group("libtpu")  # one process at a time may
