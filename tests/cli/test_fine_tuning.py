"""The commands of docs/fine-tuning.md, on a tiny model in the published layout."""

import json
import os
import re
import shlex
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from examples import smollm
from scripts.tools.kill_and_resume import ROOT, finish, journal

CONFIG = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG |= {"num_hidden_layers": 30, "vocab_size": 256, "rms_norm_eps": 1e-5, "rope_theta": 100_000}


def publish(folder):
    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,), "mlp.down_proj": (16, 24)}
    layer |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16)}
    layer |= {f"self_attn.{name}_proj": (8 if name in "kv" else 16, 16) for name in "qkvo"}
    shapes = {f"layers.{n}.{name}": shape for n in range(30) for name, shape in layer.items()}
    rng, shapes = np.random.default_rng(0), shapes | {"embed_tokens": (256, 16), "norm": (16,)}
    weights = {f"model.{name}.weight": rng.normal(len(shape) == 1, 0.1, shape) for name, shape in shapes.items()}
    folder.mkdir()
    save_file({name: x.astype(ml_dtypes.bfloat16) for name, x in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))


def llama_in_numpy(weights, tokens):
    """As PyTorch lays the weights out."""

    def weight(name):
        return np.float64(weights[f"model.{name}.weight"])

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * weight(name)

    def rotary(x):
        turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.outer(range(len(x)), [1, 100_000**-0.5]))[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    x = weight("embed_tokens")[tokens]
    for layer in (f"layers.{n}" for n in range(30)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((h @ weight(f"{layer}.self_attn.{name}_proj").T).reshape(len(x), -1, 4) for name in "qkv")
        scores = np.tril(np.exp(np.einsum("qhd,khd->hqk", rotary(q), rotary(k).repeat(2, 1)) / 2))
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + mixed.reshape(x.shape) @ weight(f"{layer}.self_attn.o_proj").T
        gate, up = (
            norm(x, f"{layer}.post_attention_layernorm") @ weight(f"{layer}.mlp.{n}_proj").T for n in ("gate", "up")
        )
        x = x + gate / (1 + np.exp(-gate)) * up @ weight(f"{layer}.mlp.down_proj").T
    return norm(x, "norm") @ weight("embed_tokens").T


@pytest.mark.slow
def test_load_train_kill_resume_and_export(tmp_path):
    publish(tmp_path / "smollm")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"```console\n(learners .*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL)
    train, export = (shlex.split(block.replace("\\\n", "")) for block in blocks[:2])

    def start(words, *more):
        command, pipes = [sys.executable, "-m", *words, *more], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True, **pipes)

    # Told to stop at step 20, so that something is left to resume however late the kill comes.
    killed, whole = start(train, "--steps", "20"), start(train, "--workdir", "whole")
    while killed.poll() is None and not (tmp_path / "runs/smollm/checkpoints/10").exists():
        time.sleep(0.002)
    killed.kill()
    killed.communicate()
    assert "Resuming from step" in finish(start(train))
    finish(whole)
    assert journal(tmp_path / "runs/smollm")[-1] == journal(tmp_path / "whole")[-1]

    finish(start(export))
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("smollm", "tuned"))
    changed = {name for name in before if not np.array_equal(np.float32(before[name]), after[name])}
    assert {name for name in before if re.search(r"layers\.2\d.*proj", name)} <= changed
    assert not [name for name in changed if re.search(r"layers\.1?\d\.|embed", name)]
    tokens = smollm.read_windows(tmp_path / "smollm")[1][:1]
    ours = smollm.our_logits(tmp_path / "runs/smollm", tmp_path / "smollm", tokens)
    np.testing.assert_allclose(ours[0], llama_in_numpy(after, tokens[0]), atol=1e-4)
