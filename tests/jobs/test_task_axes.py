"""A task's `batch_axes` and `axis_rules`."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import learners
from learners.jobs.job import Job, axes_of_task
from learners.jobs.meshes import make_mesh, mesh_for
from learners.sizing import compiler
from tests.support.devices import gpu_nodes
from tests.support.helpers import ADAM, assert_close, is_split_as, mesh_of, single, sweep

RULES = (("batch", "fsdp"), ("embed", "fsdp"), ("mlp", "tp"), ("norm", None))
INIT = linen.initializers.lecun_normal()
CONFIG = {
    "rules": [{"learner": "main"}],
    "learners": {"main": {"optimizer": ADAM}},
    "averages": {"ema": {"decay": 0.5}},
}


def constrained(hidden):
    assert linen.get_logical_axis_rules(), "the model runs without the task's rules"
    return linen.with_logical_constraint(hidden, ("batch", "mlp"))


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        kernel = self.param("kernel", linen.with_logical_partitioning(INIT, ("embed", "mlp")), (8, 4))
        scale = self.param("scale", linen.with_logical_partitioning(linen.initializers.ones, ("norm",)), (4,))
        return constrained(x @ kernel) * scale[None]


class NnxModel(nnx.Module):
    def __init__(self, key):
        self.kernel = nnx.Param(INIT(key, (8, 4)), out_sharding=("embed", "mlp"))
        self.scale = nnx.Param(jnp.ones(4), out_sharding=("norm",))

    def __call__(self, x):
        return constrained(x @ self.kernel[...]) * self.scale[...][None]


def batch(step, rows):
    """Six rows divide over `fsdp=2`, but not over `tp=2` as well."""
    return np.random.default_rng(step).standard_normal((6, 8), np.float32)[rows]


def task_of(init, apply, **fields):
    def loss(model, x, key=None):
        return jnp.mean((apply(model, x) - x[:, :4]) ** 2)

    def evaluate(model, x):
        return {"loss": loss(model, x)}

    held_out = [batch(99, slice(6))]
    return learners.Task(
        init=init, loss=loss, batch_size=6, batch=batch, evaluate=evaluate, held_out=held_out, **fields
    )


def linen_task():
    model = LinenModel()
    return task_of(lambda key: model.init(key, jnp.zeros((6, 8))), model.apply, batch_axes="fsdp", axis_rules=RULES)


def nnx_task():
    return task_of(NnxModel, NnxModel.__call__, batch_axes="fsdp", axis_rules=RULES)


def bare_task(**fields):
    """Its model has no annotations."""
    return task_of(
        lambda key: {"params": {"kernel": INIT(key, (8, 4))}}, lambda v, x: x @ v["params"]["kernel"], **fields
    )


both_tasks = pytest.mark.parametrize("task", [linen_task, nnx_task])


@both_tasks
def test_a_step_follows_the_rules_and_equals_numpy(task):
    job = Job(task(), single(), mesh_of(fsdp=2, tp=2))
    variables, rows = job.create(0), job.batch(0)
    kernel, scale = jax.tree.leaves(variables)
    assert is_split_as(kernel, P("fsdp", "tp"))
    assert is_split_as(scale, P())
    assert is_split_as(rows, P("fsdp"))

    x, before = batch(0, slice(6)), np.array(kernel)
    gradient = x.T @ (2 * (x @ before - x[:, :4]) / 24)
    with job.axes.rules_in_force():
        state = job.learner.init(variables)
    variables, _, _ = job.step(0)(variables, state, rows)
    kernel, scale = map(np.asarray, jax.tree.leaves(variables))
    assert_close(kernel, before - gradient)

    x = batch(99, slice(6))
    assert job.evaluate(variables)["loss"] == pytest.approx(np.mean((x @ kernel * scale - x[:, :4]) ** 2), rel=1e-5)
    assert linen.get_logical_axis_rules() == ()


@sweep("task", ["nnx_task", "linen_task"])
def test_the_command_trains_resumes_and_loads_as_on_one_device(command, task):
    Path("config.json").write_text(json.dumps(CONFIG))
    train = f"train config.json --task {__name__}:{task} --log-every 1"

    def losses(workdir, name="loss"):
        lines = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
        return [line.get(name) for line in lines]

    command(f"{train} --workdir laptop --steps 3")
    command(f"{train} --workdir pod --steps 2 --mesh fsdp=2,tp=2")
    command(f"{train} --workdir tuned --steps 1 --mesh fsdp=2,tp=2 --init-from pod")
    assert "Resuming from step 2" in command(f"{train} --workdir pod --steps 3 --mesh fsdp=1,tp=4")
    assert losses("pod") == pytest.approx(losses("laptop"), rel=1e-4)
    assert losses("pod", "eval/ema/loss")[-1] == pytest.approx(losses("laptop", "eval/ema/loss")[-1], rel=1e-4)
    assert 0 < losses("tuned", "eval/live/loss")[0] < losses("pod", "eval/live/loss")[1]


@pytest.mark.parametrize("task", ["linen_task", "nnx_task"])
def test_explain_counts_the_shards_that_the_rules_make(command, task):
    Path("config.json").write_text(json.dumps(CONFIG))
    report = json.loads(command(f"explain config.json --task {__name__}:{task} --mesh fsdp=2,tp=2 --json"))
    assert report["variable_bytes_per_device"] == 4 * (8 * 4 // 4 + 4)


@both_tasks
@pytest.mark.parametrize(
    ("mesh", "sizes", "kernel_shards"),
    [("fsdp=2,tp=2", {"fsdp": 2, "tp": 2}, 4), (None, {"fsdp": 2, "tp": 1}, 2)],
)
def test_fit_compiles_under_the_rules(monkeypatch, task, mesh, sizes, kernel_shards):
    monkeypatch.setattr(compiler, "devices", lambda tpu, slices: jax.devices()[:kernel_shards])
    report = learners.fit(CONFIG, task(), tpu="v5e:2x2", mesh=mesh)
    assert report.mesh == sizes
    assert report.bytes["variables"] == 4 * (8 * 4 // kernel_shards + 4)
    assert report.bytes["batch"] == 4 * 3 * 8


@pytest.mark.parametrize(
    ("batch_axes", "sizes", "batch_spec", "kernel_spec"),
    [
        (None, {"fsdp": 2, "model": 2}, P("fsdp"), P("fsdp", "model")),
        (None, {"data": 2, "tp": 3}, P(("data", "tp")), P()),
        ("fsdp", {"fsdp": 2, "tp": 2}, P("fsdp"), P("fsdp", "tp")),
        ("data", {"data": 2, "fsdp": 2}, P("data"), P("fsdp")),
        ("data", {"data": 2, "expert": 1, "tp": 2}, P("data"), P(None, "tp")),
        (["model", "data"], {"data": 3, "model": 2}, P(("model", "data")), P()),
        ((), {"tp": 4}, P(), P(None, "tp")),
    ],
)
def test_the_other_axes_split_a_model_without_annotations(batch_axes, sizes, batch_spec, kernel_spec):
    job = Job(bare_task(batch_axes=batch_axes), single(), mesh_of(**sizes))
    assert is_split_as(job.shapes["params"]["kernel"], kernel_spec)
    assert is_split_as(job.batch_shapes, batch_spec)
    assert is_split_as(job.placed(batch(0, slice(6))), batch_spec)


@both_tasks
def test_rules_may_replicate_every_parameter(task):
    rules = [["batch", ["fsdp"]], ["embed", None], ["mlp", None], ["norm", None]]  # as YAML gives them
    job = Job(dataclasses.replace(task(), axis_rules=rules), single(), mesh_of(fsdp=2, tp=2))
    assert [x.sharding.is_fully_replicated for x in jax.tree.leaves(job.shapes)] == [True, True]


def test_a_batch_must_divide_over_the_batch_axes():
    job = Job(bare_task(), single(), mesh_of(fsdp=2, tp=2))
    with pytest.raises(learners.ConfigError, match="over 4 devices along fsdp, tp times 1"):
        job.batch(0)


def test_only_the_tasks_batch_axes_cross_nodes():
    axes = axes_of_task(bare_task(batch_axes="fsdp"))
    mesh = make_mesh({"tp": 4, "fsdp": 4}, gpu_nodes(2), axes)
    nodes = np.vectorize(lambda device: device.slice_index)(mesh.devices)
    assert nodes.tolist() == [[0, 0, 1, 1]] * 4
    with pytest.raises(learners.ConfigError, match=r"batch axes \(fsdp\) do not divide"):
        make_mesh({"tp": 16, "fsdp": 1}, gpu_nodes(2), axes)


@pytest.mark.parametrize(
    ("fields", "for_hosts", "for_slices"),
    [
        ({}, {"data": 8}, {"data": 2, "fsdp": 4}),
        ({"batch_axes": "dp"}, {"dp": 8}, {"dp": 8}),
        ({"batch_axes": ("fsdp", "dp")}, {"fsdp": 1, "dp": 8}, {"fsdp": 4, "dp": 2}),
        ({"batch_axes": "fsdp", "axis_rules": RULES}, {"fsdp": 8, "tp": 1}, {"fsdp": 8, "tp": 1}),
    ],
)
def test_a_default_mesh_has_the_tasks_axes(monkeypatch, fields, for_hosts, for_slices):
    task = bare_task(**fields)
    assert mesh_for(axes_of_task(task), None) is None
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert dict(mesh_for(axes_of_task(task), None).shape) == for_hosts
    assert axes_of_task(task).default_sizes(data=2, fsdp=4) == for_slices


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"batch_axes": "fspd"}, "`batch_axes` name the mesh axis 'fspd'.* only fsdp, tp. Did you mean 'fsdp'"),
        ({"axis_rules": [("mlp", ("tp", "expert")), ("x", "y")]}, "`axis_rules` .* 'expert'.* add expert=1,y=1 to"),
        ({"batch_axes": "data,fsdp"}, "Cannot read 'data,fsdp' in a Task's `batch_axes`"),
        ({"batch_axes": ("fsdp", "fsdp")}, "several different ones"),
        ({"batch_axes": 0}, "Cannot read 0"),
        ({"axis_rules": {"mlp": "tp"}}, "pairs, not a dict"),
        ({"axis_rules": ("mlp", "tp")}, "but one is 'mlp'"),
        ({"axis_rules": [("mlp", 2)]}, "Cannot read 2 in a Task's `axis_rules`"),
    ],
)
def test_mistakes_are_named(fields, message):
    with pytest.raises(learners.ConfigError, match=message):
        Job(bare_task(**fields), single(), mesh_of(fsdp=2, tp=2))


def test_an_nnx_annotation_without_a_rule_is_named():
    task = dataclasses.replace(nnx_task(), axis_rules=RULES[:-1])
    with pytest.raises(learners.ConfigError, match=r"'norm'.*\('norm', None\)"):
        Job(task, single(), mesh_of(fsdp=2, tp=2))
