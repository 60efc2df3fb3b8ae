import gc
import os

# Set before JAX and NumPy load.
os.environ.setdefault("PJRT_NPROC", "32")  # or simulated devices can deadlock: see learners/cli/resolve.py
# Loaded from the cache, a program for several CPU devices may start its collectives in another order, and deadlock.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads would spin on the other worker's core
os.environ["COLUMNS"] = "200"  # so that tables do not wrap

import jax

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing makes millions of objects. At the default threshold, the collector would walk JAX's caches again and again.
gc.set_threshold(100_000)


def is_on_device(config):
    """`-m device` leaves the choice of the platform, and the compiler's settings, to JAX."""
    return config.option.markexpr == "device"


def pytest_addoption(parser):
    parser.addoption(
        "--like-accelerator",
        choices=["small", "large"],
        help="run on the CPU the forms of a step that an accelerator gets, for a model of this size",
    )


def take_the_forms_of_an_accelerator(size):
    from learners.core.arrays import control

    jax.lax.platform_dependent = lambda *arguments, default, **_: default(*arguments)
    control.is_large = lambda tree: size == "large"


def pytest_collection_modifyitems(config, items):
    if config.option.like_accelerator:
        items[:] = [item for item in items if not item.get_closest_marker("cpu_program")]


def pytest_xdist_auto_num_workers(config):
    return 0 if is_on_device(config) else 2  # a TPU serves one process, and on a GPU the first takes the memory


def pytest_configure(config):
    if config.option.like_accelerator:
        take_the_forms_of_an_accelerator(config.option.like_accelerator)
    if is_on_device(config):
        return
    # These keep an installed TPU runtime from looking for a cloud metadata server.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v5litepod-8",
    )
    jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
    # The tests' time goes to compiling tiny programs, so machine code is left unoptimised.
    xla_flags = "--xla_backend_optimization_level=0"
    if jax.__version__ == "0.10.2":
        # XLA's older code generator is much quicker. The newest jax aborts on this flag, and tests the default one.
        xla_flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", xla_flags)


def pytest_terminal_summary(terminalreporter, config):
    if is_on_device(config):
        device = jax.devices()[0]
        where = "the CPU, as JAX found no accelerator" if device.platform == "cpu" else device.device_kind
        terminalreporter.write_line(f"These tests ran on {where}, with jax {jax.__version__}.")
