"""MaxText's own train.py on four simulated devices, with its own optimizer and through examples/in_maxtext.py."""

import json
import shutil
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx, traverse_util
from maxtext.common import checkpointing
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train
from maxtext.utils import maxtext_utils, train_utils

import learners
from examples import in_maxtext

NO_CLOUD = """
    hardware=cpu skip_jax_distributed_system=true enable_gcp_goodput_metrics=false
    enable_gcp_step_deviation_metrics=false monitor_step_time_deviation=false
    managed_mldiagnostics_on_demand_profiling=false enable_tensorboard=false dataset_type=synthetic
    attention=dot_product sharding_tolerance=1.0
"""
TINY = """
    base_emb_dim=32 base_mlp_dim=64 base_num_query_heads=4 base_num_kv_heads=4 head_dim=8 base_num_decoder_layers=3
    vocab_size=64 max_target_length=16 per_device_batch_size=2 dtype=float32 learning_rate=3e-3
    learning_rate_schedule_steps=10 checkpoint_period=1 async_checkpointing=false
    ici_fsdp_parallelism=2 ici_tensor_parallelism=2
"""
DENSE = ""
EXPERTS = """
    decoder_block=qwen3_moe num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=64 sparse_matmul=false megablox=false
    ici_tensor_parallelism=1 ici_expert_parallelism=2
"""
STEPS = 8
KERNEL = "decoder/layers/mlp/wo/kernel"


class Run:
    """The folder of one run, which may be started several times."""

    def __init__(self, folder, settings=DENSE):
        self.folder, self.settings = folder, settings
        self.checkpoints = folder / "run" / "checkpoints"
        folder.mkdir(exist_ok=True)

    def arguments(self, settings):
        own = f"run_name=run base_output_directory={self.folder} jax_cache_dir={self.folder}/cache steps={STEPS}"
        pairs = f"{NO_CLOUD} {TINY} {own} metrics_file={self.folder}/metrics {self.settings} {settings}".split()
        return list({pair.partition("=")[0]: pair for pair in pairs}.values())

    def stock(self, settings=""):
        train.main(["train.py", *self.arguments(settings)])
        return self

    def ours(self, recipe, settings="", migrate=False):
        """`recipe` is a name, or the text of a config."""
        if ":" in recipe:
            (self.folder / "learner.yaml").write_text(recipe)
            recipe = str(self.folder / "learner.yaml")
        with (
            mock.patch.object(optimizers, "get_optimizer"),
            mock.patch.object(checkpointing, "load_state_if_possible"),
            pytest.raises(SystemExit) as ending,
        ):
            in_maxtext.main(["--learner", recipe, *["--migrate"] * migrate, *self.arguments(settings)])
        if ending.value.code:
            raise ending.value
        return self

    def copy(self, folder, last_step):
        """The run as it was after this step."""
        other = Run(folder, self.settings)
        shutil.copytree(self.checkpoints / str(last_step), other.checkpoints / str(last_step))
        return other

    @property
    def losses(self):
        lines = map(json.loads, (self.folder / "metrics").read_text().splitlines())
        return {int(line["step"]): line["learning/loss"] for line in lines}

    def stored(self, step=STEPS - 1):
        """All arrays of a step by their paths, as Orbax alone reads them."""
        tree = ocp.StandardCheckpointer().restore(self.checkpoints / str(step) / "items")
        leaves = jax.tree.leaves_with_path(tree)
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves if "aux" not in str(path)
        }

    def weights(self, step=STEPS - 1):
        pairs = self.stored(step).items()
        return {path.removeprefix("params/params/"): np.asarray(x) for path, x in pairs if path.startswith("params/")}


def assert_same_losses(run, reference, first=0):
    assert list(run.losses) == list(range(first, STEPS))
    expected = [reference.losses[step] for step in run.losses]
    np.testing.assert_allclose(list(run.losses.values()), expected, atol=1e-5)
    assert reference.losses[STEPS - 1] < reference.losses[0] - 0.1


def assert_same_arrays(found, expected, atol=0):
    assert found.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(found[path], expected[path], rtol=0, atol=atol, err_msg=path)


@pytest.fixture(autouse=True)
def room_to_compile():
    jax.clear_caches()


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("stock")).stock()


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("ours")).ours("maxtext")


def test_adamw_has_maxtexts_losses(ours, stock):
    assert_same_losses(ours, stock)


@pytest.mark.parametrize(
    ("model", "opt_type", "recipe"),
    [(DENSE, "muon", "maxtext_muon"), (EXPERTS, "adamw", "maxtext"), (EXPERTS, "muon", "maxtext_muon")],
    ids=["dense-muon", "experts-adamw", "experts-muon"],
)
def test_a_recipe_has_maxtexts_losses_and_takes_its_run_over(model, opt_type, recipe, tmp_path):
    stock = Run(tmp_path / "stock", model).stock(f"opt_type={opt_type}")
    assert_same_losses(Run(tmp_path / "ours", model).ours(recipe, "enable_checkpointing=false"), stock)
    assert_same_losses(stock.copy(tmp_path / "taken", 3).ours(recipe), stock, first=4)


def test_a_stock_run_is_taken_over_from_another_folder(stock, tmp_path):
    taken = Run(tmp_path).ours("maxtext", f"load_full_state_path={stock.checkpoints}/3/items")
    assert_same_losses(taken, stock, first=4)


FREEZE_LOWEST = r"""
extends: maxtext
rules: [{match: 'decoder/layers[/_]0/.*', update: none}, {learner: rest}]
"""


def test_a_frozen_layer_gives_maxtexts_losses(tmp_path):
    """MaxText itself can freeze a layer only in an unscanned model."""
    unscanned = "scan_layers=false enable_checkpointing=false"
    stock = Run(tmp_path / "stock", unscanned).stock("trainable_parameters_mask=['^(?!.*layers_0)']")
    assert_same_losses(Run(tmp_path / "ours", unscanned).ours(FREEZE_LOWEST), stock)


def test_a_scanned_layer_is_frozen_and_later_thawed(tmp_path):
    run = Run(tmp_path).ours(FREEZE_LOWEST, "steps=4")
    moved = np.abs(run.weights(3)[KERNEL] - run.weights(0)[KERNEL]).max((0, 2))
    assert (moved > 0).tolist() == [False, True, True]
    with pytest.raises(learners.CheckpointError, match="(?s)migrate=True.*Started afresh"):
        run.ours("maxtext")
    with pytest.raises(SystemExit, match="Give them a learner"):
        run.ours("maxtext", migrate=True)
    thawing = r"""
        extends: maxtext
        rules: [{match: 'decoder/layers/0/.*', learner: thawed}, {learner: rest}]
        learners: {thawed: {optimizer: {name: adam, learning_rate: 1e-3}}}
    """
    run.ours(thawing, "steps=5", migrate=True)
    # The first step of a new Adam has the size of its rate.
    assert np.abs(run.weights(4)[KERNEL] - run.weights(3)[KERNEL])[:, 0].max() == pytest.approx(1e-3, rel=1e-3)


def test_a_killed_run_resumes_to_the_same_bytes(ours, tmp_path):
    run = Run(tmp_path)
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, in_maxtext.__file__, *run.arguments("steps=1000 async_checkpointing=true")]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while process.poll() is None and not (run.checkpoints / "2").exists():
            time.sleep(0.01)
        process.kill()
    assert process.wait() == -9, (tmp_path / "log").read_text()
    last = max(int(folder.name) for folder in run.checkpoints.iterdir() if folder.name.isdecimal())
    steps = max(STEPS, last + 2)  # the kill may have come late
    unbroken = ours if steps == STEPS else Run(tmp_path / "unbroken").ours("maxtext", f"steps={steps}")
    assert_same_arrays(run.ours("maxtext", f"steps={steps}").stored(steps - 1), unbroken.stored(steps - 1))


def exported(run, folder, *options):
    file = folder / "model.safetensors"
    subprocess.run([sys.executable, "-m", "learners", "export", run.checkpoints, file, *options], check=True)
    return {name.replace(".", "/"): array for name, array in safetensors.numpy.load_file(file).items()}


def ema_in_numpy(run):
    """The rate of step 0 is 0, so its weights are the first ones."""
    ema = run.weights(0)
    for step in range(1, STEPS):
        decay = (1 + step) / (10 + step)
        ema = {path: decay * ema[path] + (1 - decay) * x for path, x in run.weights(step).items()}
    return ema


def test_the_ema_is_exported(ours, tmp_path):
    assert_same_arrays(exported(ours, tmp_path, "--average", "ema"), ema_in_numpy(ours), atol=1e-6)


def test_an_edited_config_keeps_the_moments_and_the_ema(ours, tmp_path):
    """The scale changes no update. But it cuts the stacks, and so changes the keys of their state."""
    edited = "extends: maxtext\nlr_scales: [{match: 'decoder/layers/1/.*', scale: 1.0}]"
    run = ours.copy(tmp_path, 3).ours(edited)
    assert any("{1..1}" in path for path in run.stored())
    assert_same_losses(run, ours, first=4)
    assert_same_arrays(exported(run, tmp_path, "--average", "ema"), ema_in_numpy(ours), atol=1e-6)


def shardings_of(start):
    """Those that MaxText gives the weights and the state, when `start()` trains."""
    set_up, shardings = maxtext_utils.setup_initial_state, {}

    def noting(*args, **kwargs):
        state, *others = set_up(*args, **kwargs)
        shardings.update(traverse_util.flatten_dict(nnx.to_pure_dict(jax.tree.map(lambda x: x.sharding, state))))
        return state, *others

    with mock.patch.object(maxtext_utils, "setup_initial_state", noting):
        start()
    return shardings


def test_the_state_is_split_as_its_weights_and_offload_warns(tmp_path):
    config = FREEZE_LOWEST + "averages: {ema: {offload: true}}"
    with pytest.warns(UserWarning, match="optimizer_memory_host_offload"):
        shardings = shardings_of(lambda: Run(tmp_path).ours(config, "steps=1 enable_checkpointing=false"))
    specs = {"/".join(map(str, keys)): sharding.spec for keys, sharding in shardings.items()}
    of_kernel = [spec for path, spec in specs.items() if path.endswith("mlp/wo/kernel")]
    assert len(of_kernel) == 4  # the weights, two moments and the EMA
    assert set(of_kernel) == {specs[f"model/{KERNEL}"]}
    assert "tensor" in str(of_kernel[0])


def test_our_optimizer_resumes_in_the_place_of_flaxs(stock, tmp_path):
    """MaxText saves its `step` and `opt_state` by name."""

    def get_optimizer(config, schedule, model=None, mesh=None):
        learners.register("maxtext", lambda: schedule)
        return in_maxtext.make_learner("maxtext")

    with (
        mock.patch.object(optimizers, "get_optimizer", get_optimizer),
        mock.patch.object(train_utils.nnx, "Optimizer", lambda model, learner, wrt: learners.Optimizer(model, learner)),
    ):
        run = Run(tmp_path).stock("steps=4")
        (tmp_path / "metrics").unlink()
        assert_same_losses(run.stock(), stock, first=4)


def test_a_config_that_would_ignore_maxtexts_schedule_is_refused(tmp_path):
    learners.register("maxtext", lambda: lambda step: 0.5)
    learners.load_config("maxtext_muon").save(tmp_path / "copy.yaml")
    with pytest.raises(SystemExit, match="would ignore MaxText's schedule"):
        in_maxtext.make_learner(tmp_path / "copy.yaml")


def test_a_config_is_explained_on_the_weights_of_a_stock_checkpoint(stock, tmp_path):
    config = tmp_path / "slower.yaml"
    config.write_text("extends: maxtext_muon\nlr_scales: [{match: 'token_embedder/embedding', scale: 0.5}]")
    explain = [sys.executable, "-m", "learners", "explain", config, "--weights", stock.checkpoints, "--json"]
    report = json.loads(subprocess.check_output(explain))
    assert "decoder/layers/{0..2}/mlp/wo/kernel" in [group["path"] for group in report["rules"][0]["groups"]]
