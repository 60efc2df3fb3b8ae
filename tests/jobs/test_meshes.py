"""Meshes on stand-ins for devices that this machine does not have."""

import itertools

import jax
import pytest

import learners
from learners.jobs.meshes import make_mesh
from tests.support.devices import Device, gpu_nodes
from tests.support.helpers import sweep


def tpu(kind, shape, slices=1):
    places = itertools.product(range(slices), itertools.product(*map(range, shape)))
    return [Device(number, kind, coords, index) for number, (index, coords) in enumerate(places)]


@pytest.mark.parametrize(
    ("devices", "sizes"),
    [
        (tpu("TPU v6 lite", (16, 16, 1)), {"fsdp": 64, "model": 4}),
        (tpu("TPU v5 lite", (16, 16, 1)), {"fsdp": 64, "model": 4}),
        (tpu("TPU v4", (4, 4, 4)), {"fsdp": 8, "model": 8}),
        (tpu("TPU v5p", (4, 4, 4)), {"fsdp": 8, "model": 8}),
    ],
    ids=["v6e", "v5e", "v4", "v5p"],
)
def test_one_slice(devices, sizes):
    mesh = make_mesh(sizes, devices)
    assert (dict(mesh.shape), set(mesh.devices.flat)) == (sizes, set(devices))


@sweep(
    ("devices", "sizes", "crossing"),
    [
        (tpu("TPU v5 lite", (4, 4, 1), 2), {"fsdp": 4, "data": 2, "model": 4}, {"data"}),
        (tpu("TPU v5p", (2, 2, 4), 2), {"model": 4, "fsdp": 8}, {"fsdp"}),
        (gpu_nodes(2), {"data": 4, "model": 4}, {"data"}),
        (gpu_nodes(4), {"data": 2, "fsdp": 8, "tensor": 2}, {"data", "fsdp"}),
    ],
)
def test_only_batch_axes_cross_slices(devices, sizes, crossing):
    mesh = make_mesh(sizes, devices)
    assert (dict(mesh.shape), set(mesh.devices.flat)) == (sizes, set(devices))
    slices = jax.numpy.array([device.slice_index for device in mesh.devices.flat]).reshape(mesh.devices.shape)
    assert {name for axis, name in enumerate(sizes) if (slices.min(axis) != slices.max(axis)).any()} == crossing


def test_a_model_axis_may_not_cross():
    with pytest.raises(learners.ConfigError, match="Add an axis such as data=2"):
        make_mesh({"model": 16}, gpu_nodes(2))


def test_a_pod_without_its_cluster_flags_fails_at_once(command, monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    assert "one of 4 hosts" in command("train default", status=2)
    assert not list(tmp_path.iterdir())
