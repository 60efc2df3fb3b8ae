"""Configs as Hydra and ml_collections hand them to a program."""

import dataclasses
import enum

import hydra
import jax.numpy as jnp
import ml_collections
import pytest
from omegaconf import OmegaConf

import learners
from learners.config import files


def sgd(rate, **more):
    return {
        "rules": [{"learner": "a"}],
        "learners": {"a": {"optimizer": {"name": "sgd", "learning_rate": rate}}},
    } | more


def rate_of(source, overrides=()):
    return learners.load_config(source, overrides).learners["a"].optimizer.rate


def test_hydra_composes_a_recipe_as_it_is(tmp_path):
    (tmp_path / "learner").mkdir()
    (tmp_path / "learner" / "default.yaml").write_text((files.RECIPES / "default.yaml").read_text())
    main = "defaults: [{learner: default}, _self_]\nepochs: 7\nlearner: {total_steps: '100 * ${epochs}'}\n"
    (tmp_path / "config.yaml").write_text(main)
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        cfg = hydra.compose("config", ["learner.vars.lr=1e-3", "epochs=3"])
    expected = learners.load_config("default", ["vars.lr=1e-3", "total_steps=300"])
    assert learners.CompositeLearner(cfg.learner).config == expected
    with pytest.raises(learners.ConfigError, match=r"CompositeLearner\(cfg.learner\)"):
        learners.CompositeLearner(cfg)


def test_hydra_instantiates_a_learner():
    cfg = OmegaConf.create({"lr": 0.5, "tx": {"_target_": "learners.CompositeLearner", "config": sgd("${lr}")}})
    assert hydra.utils.instantiate(cfg.tx) == learners.CompositeLearner(sgd(0.5))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("${lr}", 0.5),
        ("${vars.own}", 0.25),
        ("${opt.vars.own}", 0.25),
        ("${....vars.own}", 0.25),
        ("2 * ${....vars.own}", 0.5),
        ("${vars.own} * ${lr}", 0.125),
        ("1 / ${vars.ratio}", 0.5),
        ("2 + ${minus} * ${minus}", 6),
        ("2 * ${oc.select:....vars.own,9}", 0.5),
        ("${oc.select:absent,${lr}}", 0.5),
        ("2 * ${oc.env:LEARNERS_TEST_RATE}", 0.2),
    ],
)
def test_references_lead_into_the_config_and_out_of_it(written, expected, monkeypatch):
    monkeypatch.setenv("LEARNERS_TEST_RATE", "0.1")
    own = {"own": 0.25, "ratio": "${four} / 2"}
    cfg = OmegaConf.create({"lr": 0.5, "four": 4, "minus": -2, "opt": sgd(written, vars=own)})
    OmegaConf.set_struct(cfg, True)
    OmegaConf.set_readonly(cfg, True)
    assert rate_of(cfg.opt) == expected


def test_vars_in_both_places_are_refused():
    cfg = OmegaConf.create({"vars": {"lr": 0.5}, "opt": sgd("${vars.lr}", vars={"lr": 0.25})})
    with pytest.raises(learners.ConfigError, match="root of your config"):
        rate_of(cfg.opt)


def test_an_override_that_comes_too_late_is_refused():
    cfg = OmegaConf.create({"opt": sgd("${opt.vars.lr}", vars={"lr": 0.5})})
    with pytest.raises(learners.ConfigError, match="'vars.lr=1' does not reach"):
        rate_of(cfg.opt, ["vars.lr=1"])


def test_an_override_that_reaches_only_some_references_is_refused():
    cfg = OmegaConf.create(sgd("${oc.select:absent,${vars.lr}}", vars={"lr": 0.5, "same": "${vars.lr}"}))
    with pytest.raises(learners.ConfigError, match="does not reach"):
        learners.load_config(cfg, ["vars.lr=1"])


def test_keys_that_forward_the_programs_own():
    own = sgd("${vars.lr}", total_steps="${total_steps}", vars="${vars}", extends="${vars.base}")
    cfg = OmegaConf.create({"total_steps": 9, "vars": {"lr": 0.5, "base": None}, "opt": own})
    assert (learners.load_config(cfg.opt).total_steps, rate_of(cfg.opt)) == (9, 0.5)
    assert rate_of(OmegaConf.create({"vars": {"seed": 1}, "opt": sgd("${vars.lr}", vars={"lr": 0.5})}).opt) == 0.5
    assert learners.load_config(OmegaConf.create({"vars": {"base": "default"}, "extends": "${vars.base}"})).rules


@pytest.mark.parametrize("written", ["1 / ${ratio}", "${inverse}", "${minus} ** 2"])
def test_a_formula_that_hydra_would_splice_without_parentheses_is_refused(written):
    cfg = OmegaConf.create({"ratio": "8 / 2", "inverse": "1 / ${ratio}", "minus": -2, "opt": sgd(written)})
    with pytest.raises(learners.ConfigError, match="learning_rate: .*parentheses"):
        learners.load_config(cfg.opt)


def test_a_structured_config():
    @dataclasses.dataclass
    class Rule:
        update: enum.Enum("Update", "all none")
        match: str = ".*"

    rule = OmegaConf.structured(Rule)
    OmegaConf.update(rule, "update", "none")
    assert learners.load_config({"rules": [rule]}) == learners.load_config({"rules": [{"update": "none"}]})


def test_an_override_reaches_a_reference():
    config = sgd("${vars.lr}", vars={"lr": 0.5})
    assert rate_of(OmegaConf.create(config), ["vars.lr=0.25"]) == 0.25
    assert rate_of(OmegaConf.create({"opt": config}).opt, ["vars.lr=0.25"]) == 0.25


def test_a_reference_may_stand_for_a_section_or_be_part_of_a_regex():
    cfg = OmegaConf.create({"stem": "a - b", "adam": {"name": "adam", "learning_rate": "${.b1}", "b1": 0.5}})
    cfg.opt = {"rules": [{"match": "${stem}/.*", "learner": "a"}], "learners": {"a": {"optimizer": "${adam}"}}}
    config = learners.load_config(cfg.opt).to_dict()
    assert config["rules"][0]["match"] == "a - b/.*"
    assert config["learners"]["a"]["optimizer"] == {"name": "adam", "learning_rate": 0.5, "b1": 0.5}


@pytest.mark.parametrize(("written", "message"), [("???", "learning_rate.*[Mm]issing"), ("${absent}", "'absent' not")])
def test_a_value_that_hydra_lacks_is_named(written, message):
    with pytest.raises(learners.ConfigError, match=message):
        learners.load_config(OmegaConf.create({"opt": sgd(written)}).opt)


def test_ml_collections_with_references_also_inside_lists():
    config = ml_collections.ConfigDict({"lr": 1.0, "frozen": "a"})
    config.opt = sgd(config.get_ref("lr") / 2, averages={"ema": {"decay": 0.9, "dtype": jnp.bfloat16}})
    config.opt.rules = [
        {"match": config.get_ref("frozen"), "update": "none"},
        ml_collections.ConfigDict({"learner": "a"}),
    ]
    config.lr, config.frozen = 0.5, "stem/.*"
    expected = sgd(0.25, averages={"ema": {"decay": 0.9, "dtype": "bfloat16"}})
    expected["rules"].insert(0, {"match": "stem/.*", "update": "none"})
    assert learners.load_config(config.lock().opt) == learners.load_config(expected)


def test_a_frozen_config_dict():
    config = ml_collections.FrozenConfigDict({"extends": "default", "vars": {"lr": 0.5}})
    assert learners.load_config(config) == learners.load_config("default", ["vars.lr=0.5"])
