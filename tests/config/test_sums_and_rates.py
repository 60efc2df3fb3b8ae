"""Arithmetic in a config, the schedules `wsd` and `rsqrt`, and independent weight decay."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import learners
from learners.config import registry
from tests.support.helpers import ADAM, SGD, assert_close, params, random_tree, run, run_optax, single

VARS = {"lr": 0.01, "width": 512, "ratio": "${vars.width} / 256", "alias": "${vars.ratio}", "minus": -2}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${vars.lr} / ${vars.width}", 0.01 / 512),
        ("${vars.lr} / ${vars.ratio}", 0.005),
        ("1 / ${vars.alias} ** 2", 0.25),
        ("${vars.minus} ** 2", 4),
        ("(1 - 1e-1) * 1_000 + -1", 899),
    ],
)
def test_sums(text, value):
    learner = single(SGD | {"learning_rate": text}, vars=VARS)
    assert learner.config.learners["main"].optimizer.rate == pytest.approx(value)
    assert learners.load_config(learner.config.to_dict()) == learner.config


def test_sums_serve_durations_and_overrides_and_leave_text_alone():
    words = {"low": 0, "high": 7, "range": "${vars.low}-${vars.high}", "title": "run - ${vars.high}"}
    raw = {"vars": VARS | words, "total_steps": "${vars.width} * 2", "rules": [{"match": "${vars.low}/${vars.high}"}]}
    config = learners.load_config(
        raw | {"skip": {"spike": {"patience": "(100 / ${vars.ratio})%"}}}, ["vars.width=1024"]
    )
    assert (config.total_steps, config.skip.spike.patience, config.rules[0].match) == (2048, 512, "0/7")
    assert (config.vars["range"], config.vars["title"]) == ("0-7", "run - 7")


def with_start(text):
    config = single(
        SGD, {"start_step": text}, total_steps=1000, steps_per_epoch=50, vars={"warmup": "5%", "n": 2}
    ).config
    return config.learners["main"].start_step


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("${total_steps} - ${vars.warmup}", 950),
        ("100% - 10%", 900),
        ("100 + ${vars.n} epochs - 1 step", 199),
        ("${vars.warmup} / 3", 17),
        ("0.07 * 100", 7),
    ],
)
def test_a_unit_belongs_to_the_number_before_it(text, steps):
    assert with_start(text) == steps


def test_nothing_is_divided_by_a_unit():
    with pytest.raises(learners.ConfigError, match=r"write `\(100 / 4\)%`"):
        with_start("100 / 4%")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 / (${vars.ratio} - 2)", "division by zero"),
        ("9 ** 9 ** 9 ** 9", "cannot work out"),
        ("(0 - 1) ** 0.5", "cannot work out"),
        ("1 + ()", "A formula has numbers"),
        ("(" * 500 + "1 + 1" + ")" * 500, "A formula has numbers"),
        ("${vars.lr}/${vars.width}", "put spaces around each operator"),
        ("abs(1) + 1", "expected a number"),
        ("1 + 5%", "takes no unit"),
    ],
    ids=range(8),
)
def test_what_is_no_sum_is_refused(text, message):
    with pytest.raises(learners.ConfigError, match=f"learning_rate: .*{message}"):
        single(SGD | {"learning_rate": text}, vars=VARS)


def rates(schedule, steps):
    learner, variables = single(SGD | {"learning_rate": schedule}), params(w=0)
    state, found = learner.init(variables), []
    for _ in range(steps):
        variables, state, metrics = learner.update(variables, state, {"w": 1.0})
        found.append(metrics["main/learning_rate"])
    return np.array(found)


@pytest.mark.parametrize(
    ("shape", "falling"),
    [("linear", [0.75, 0.5, 0.25]), ("cosine", [0.853553, 0.5, 0.146447]), ("sqrt", [0.5, 0.292893, 0.133975])],
)
def test_wsd(shape, falling):
    schedule = {"name": "wsd", "peak_value": 3, "end_value": 1, "warmup_steps": 2, "stable_steps": 1, "decay_steps": 4}
    assert_close(rates(schedule | {"shape": shape}, 9), np.array([0, 1.5, 3, 3, *(1 + 2 * np.array(falling)), 1, 1]))


def test_rsqrt():
    n = np.arange(8)
    assert_close(rates({"name": "rsqrt", "peak_value": 2}, 8), 2 / np.sqrt(n + 1))
    noam = 2 * np.minimum(n / 3, np.sqrt(3 / np.maximum(n, 1)))
    assert_close(rates({"name": "rsqrt", "peak_value": 2, "warmup_steps": 3}, 8), noam)
    assert_close(rates({"name": "rsqrt", "peak_value": 2, "timescale_steps": 4}, 8), 2 / np.sqrt(1 + n / 4))


@pytest.mark.slow
def test_a_schedule_may_have_the_name_of_an_optimizer_but_not_of_a_schedule(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_registered_traits", {})

    def level(level):
        return lambda count: jnp.float32(level)

    learners.register("soap", level)
    rate, variables = {"name": "soap", "level": 0.5}, {"params": {"w": jnp.eye(2)}}
    assert rates(rate, 1) == [0.5]
    found, expected = (run(single({"name": "soap", "learning_rate": x}), variables, 3)[0] for x in (rate, 0.5))
    assert_close(found, expected)
    for name, factory in (("wsd", level), ("max_norm", level), ("soap", optax.sgd), ("normuon", lambda: 1 / 0)):
        with pytest.raises(learners.ConfigError, match="is built in"):
            learners.register(name, factory)


@pytest.mark.parametrize("as_input", [False, True])
def test_independent_decay_is_adamws_over_the_peak_rate(as_input):
    schedule = {"name": "warmup_cosine_decay_schedule", "init_value": 0, "warmup_steps": 2, "decay_steps": 6}
    rate = {"input": "lr", "times": schedule | {"peak_value": 2}} if as_input else schedule | {"peak_value": 0.02}
    own, tree = {"independent_decay": {"match": "a", "rate": 0.1}}, random_tree(a=(3,), b=(3,))
    learner = single(ADAM | {"learning_rate": rate}, own, inputs={"lr": 0.01} if as_input else {})
    schedule = optax.warmup_cosine_decay_schedule(0, 0.02, 2, 6)
    tx = optax.adamw(schedule, weight_decay=0.1 / 0.02, mask={"a": True, "b": False})
    assert_close(run(learner, {"params": tree}, 5)[0]["params"], run_optax(tx, tree, 5)[0])
    assert learners.load_config(learner.config.to_dict()) == learner.config


def test_independent_decay_takes_a_bare_number_and_ignores_the_scales():
    learner = single(SGD | {"learning_rate": 0}, {"independent_decay": 0.5}, lr_scales=[{"scale": 0.1}])
    assert run(learner, params(w=8), 2)[0]["params"]["w"] == 2


@pytest.mark.parametrize(
    ("optimizer", "decay", "message"),
    [
        (SGD, 2, r"rate: must lie in \[0, 1\]"),
        (SGD, {"match": "v", "rate": 0.1}, "'v' matches no leaf of this learner"),
        ({"name": "schedule_free_sgd"}, 0.1, "keeps its own track"),
        (SGD | {"learning_rate": {"name": "multi_step", "init_value": 1, "factor": 2, "milestones": [1]}}, 0.1, "peak"),
    ],
)
def test_independent_decay_says_where_it_cannot_work(optimizer, decay, message):
    with pytest.raises(learners.ConfigError, match=message):
        single(optimizer, {"independent_decay": decay}).init(params(w=1))


@pytest.mark.parametrize("stage", [("scale_by_schedule", "step_size_fn"), ("scale", "step_size")])
def test_independent_decay_follows_a_schedule_anywhere_in_a_chain(stage):
    schedule = {"name": "wsd", "peak_value": 0.5, "warmup_steps": 2, "stable_steps": 1, "decay_steps": 1}
    learner = single([ADAM, {"name": stage[0], stage[1]: schedule}], {"independent_decay": 0.1})
    variables, state, shares = params(w=1), learner.init(params(w=1)), []
    for _ in range(5):
        new, state, _ = learner.update(variables, state, {"w": 0.0})
        shares.append(1 - new["params"]["w"])
    assert_close(shares, [0, 0.05, 0.1, 0.1, 0])


@pytest.mark.parametrize(
    ("formula", "steps"),
    [
        ("${vars.n} ${vars.unit} - 10", 190),
        ("${vars.n}e2 - 10", 190),
        ("${vars.n}% + 1", 21),
        ("100 / ${vars.sum}", 25),
    ],
)
def test_a_reference_may_be_an_operand_or_a_piece_of_one(formula, steps):
    rate = {"name": "cosine_decay_schedule", "init_value": 1, "decay_steps": formula}
    numbers = {"n": 2, "unit": "epochs", "sum": "2 + 2"}
    config = single(SGD | {"learning_rate": rate}, vars=numbers, steps_per_epoch=100, total_steps=1000).config
    assert config.learners["main"].optimizer.rate.argument("decay_steps") == steps
