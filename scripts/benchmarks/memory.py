"""How far the resident memory of a new process rises during one call."""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import jax
import psutil


def peak_rise(prepare, *arguments):
    """In bytes. `prepare(*arguments)` is not measured, and returns the function that is."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, prepare, *arguments).result()


def _measure(prepare, *arguments):
    function, process, done = prepare(*arguments), psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample():
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    jax.block_until_ready(function())
    done.set()
    return max(samples) - samples[0]
