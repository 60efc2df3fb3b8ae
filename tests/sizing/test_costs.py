import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from learners.sizing import compiler, costs, hlo
from learners.sizing.costs import Costs
from tests.sizing.marks import needs_gpu

MIB = 2**20
LENGTH = MIB // 4  # of a vector of 1 MiB


def mesh_of(devices):
    return Mesh(np.array(compiler.gpus(f"h100:{devices}")), ("x",))


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh_of(1), P()))


def count(function, *args, **options):
    return costs.count(jax.jit(function, **options).lower(*args).compile())


def about(size):
    """Counters and predicates add a few bytes."""
    return pytest.approx(size, abs=1024)


@pytest.mark.parametrize(
    ("hlo_type", "expected"),
    [
        ("f32[8,128]{1,0}", 4096),
        ("s32[]", 4),
        ("pred[7]{0}", 7),
        ("f8e4m3fn[16]{0}", 16),
        ("bf16[8,128]{1,0:T(8,128)(2,1)}", 2048),
        ("(bf16[3]{0}, /*index=1*/u32[2]{0}, token[])", 14),
        ("(f32[8]{0:S(5)}, f32[2]{0})", 8),
    ],
)
def test_the_size_of_a_type(hlo_type, expected):
    assert hlo.device_bytes(hlo_type) == expected


@needs_gpu
@pytest.mark.parametrize(("donated", "peak"), [((), 3 * MIB), (0, 2 * MIB)])
def test_fused_arithmetic_is_one_kernel(donated, peak):
    actual = count(lambda x, y: jnp.sin(x) * y + x, array(LENGTH), array(LENGTH), donate_argnums=donated)
    assert actual == Costs(peak_bytes=peak, memory_traffic_bytes=3 * MIB, network_traffic_bytes=0, kernels=1, waits=0)


@needs_gpu
def test_a_loop_counts_for_each_known_trip():
    def loop(trips):
        return count(lambda x: jax.lax.fori_loop(0, trips, lambda _, x: jnp.sin(x), x), array(LENGTH), donate_argnums=0)

    ten = loop(10)
    assert ten.memory_traffic_bytes == about(20 * MIB)
    assert ten.waits == 0
    assert loop(15).kernels - ten.kernels == 5 * 2  # the sine and the counter


@needs_gpu
def test_an_open_loop_counts_once_and_waits():
    def loop(x, trips):
        return jax.lax.fori_loop(0, trips, lambda _, x: jnp.sin(x), x)

    actual = count(loop, array(LENGTH), array(dtype="int32"), donate_argnums=0)
    assert actual.memory_traffic_bytes == about(2 * MIB)
    assert actual.waits == 1


@needs_gpu
@pytest.mark.parametrize("order", [1, -1])
def test_a_branch_counts_as_its_heavier_side_and_waits(order):
    def light(x, y):
        return jnp.sin(x)

    def heavy(x, y):
        return jnp.sin(x) + jax.lax.optimization_barrier(y)  # or the compiler would turn the branch into a select

    sides = [light, heavy][::order]
    actual = count(lambda flag, x, y: jax.lax.cond(flag, *sides, x, y), array(dtype="bool"), *[array(LENGTH)] * 2)
    assert actual.memory_traffic_bytes == about(3 * MIB)
    assert actual.waits == 1


@needs_gpu
def test_a_slice_in_place_moves_only_the_slice():
    def write_row(stack, row, index):
        return jax.lax.dynamic_update_index_in_dim(stack, jnp.sin(row), index, axis=0)

    actual = count(write_row, array(16, LENGTH), array(LENGTH), array(dtype="int32"), donate_argnums=0)
    assert actual.memory_traffic_bytes == about(2 * MIB)
    assert actual.peak_bytes == about(17 * MIB)


@needs_gpu
def test_a_slice_of_a_stack_reads_only_the_slice():
    def read_row(stack, index):
        return jnp.sin(jax.lax.dynamic_index_in_dim(stack, index))

    assert count(read_row, array(16, LENGTH), array(dtype="int32")).memory_traffic_bytes == about(2 * MIB)


@needs_gpu
@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (lambda x: jax.lax.psum(x, "x"), 2 * MIB),
        (lambda x: jax.lax.all_gather(x, "x", tiled=True), 8 * MIB),
        (lambda x: jax.lax.psum_scatter(x, "x", tiled=True), MIB),
    ],
    ids=["all-reduce", "all-gather", "reduce-scatter"],
)
def test_network_traffic(collective, expected):
    mesh = mesh_of(8)
    shards = jax.ShapeDtypeStruct((8 * LENGTH,), "float32", sharding=NamedSharding(mesh, P("x")))
    actual = count(jax.shard_map(collective, mesh=mesh, in_specs=P("x"), out_specs=P("x")), shards)
    assert actual.network_traffic_bytes == expected


@needs_gpu
def test_host_memory_is_not_device_memory():
    on_host = NamedSharding(mesh_of(1).abstract_mesh, P(), memory_kind="pinned_host")
    offloaded = jax.ShapeDtypeStruct((16 * LENGTH,), "float32", sharding=on_host)

    def sine_beside(offloaded, x):
        return offloaded, jnp.sin(x)

    def fetch(offloaded, x):
        return jax.device_put(offloaded, jax.memory.Space.Device), x

    assert count(sine_beside, offloaded, array(LENGTH), donate_argnums=0).peak_bytes == about(2 * MIB)
    assert count(fetch, offloaded, array(LENGTH), donate_argnums=1).memory_traffic_bytes == 16 * MIB
