"""All that a program could name in the last release is recorded. It must still be there, or be in CHANGELOG.md.

To record a release, run `python -m tests.release.test_api COMMIT` on it, and delete the record before.
"""

import ast
import dataclasses
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import typer

import learners
from learners.cli.main import app
from learners.config import files, registry
from learners.config.json_schema import json_schema

RECORDS = Path(__file__).parents[1] / "data" / "api"
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
RESULTS = ("Explanation", "FitReport", "MigrationReport", "Restored")  # programs read these, and never make one
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def signature(name, function):
    """One line for each parameter, so that a release may add more. The last line keeps it from requiring more."""
    required = []
    for index, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name}: takes {p.kind.description} arguments"
            continue
        position = f" at {index}" if p.kind in POSITIONAL else ""
        default = "" if p.default is p.empty else f" = {p.default!r}"
        yield f"{name}: {p.name}{position}{default}"
        required += [p.name] if p.default is p.empty else []
    yield f"{name}: requires {required}"


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("learners")]
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in sorted({*fields, *(member for base in own for member in vars(base))}):
        if not member.startswith(("_", "model_")):
            yield f"{name}.{member}"
            if inspect.isroutine(function := getattr(cls, member, None)):
                yield from signature(f"{name}.{member}", function)


def exports():
    for name in learners.__all__:
        yield name
        value = getattr(learners, name)
        if not inspect.isclass(value):
            yield from signature(name, value) if callable(value) else ()
            continue
        if name not in RESULTS and not issubclass(value, Exception | learners.Config | int):
            yield from signature(name, value.__init__)
        yield from members(name, value)
        for base in value.__mro__[1:]:
            if base.__name__ in ("ValueError", "Exception", "TrainState", "Pytree"):
                yield f"{name} is a {base.__name__}"


def keys(name, node):
    if isinstance(node, dict):
        for key, child in node.items():
            yield f"{name}[{key}]"
            yield from keys(f"{name}[{key}]", child)
    elif isinstance(node, list) and node:
        yield from keys(f"{name}[]", node[0])


def results():
    """What users are handed without importing its type."""
    own = {"optimizer": {"name": "adam", "learning_rate": 0.1}, "kfac": True}
    asked = {"update_norm": True, "param_norm": True, "per_leaf": True}
    config = {"rules": [{"learner": "a"}], "learners": {"a": own}, "averages": {"ema": {"decay": 0}}, "metrics": asked}
    learner, variables = learners.CompositeLearner(config), {"params": {"kernel": jnp.eye(2)}}
    _, state, metrics = learner.step(
        lambda v, *_: jnp.sum(jnp.eye(2) @ v["params"]["kernel"]), variables, learner.init(variables)
    )
    yield from keys("metrics", metrics)
    yield from (f"state.learners[a].{field}" for field in state.learners["a"]._fields)
    yield from (f"state.averages[ema].{field}" for field in state.averages["ema"]._fields)
    yield from members("explanation", type(learner.explain(variables)))
    yield from keys("explanation", learner.explain(variables).to_dict())
    with tempfile.TemporaryDirectory() as directory, learners.Checkpointer(directory, learner) as checkpointer:
        checkpointer.save(variables, state)
        restored = checkpointer.restore(variables)
    yield from members("restored", type(restored))
    yield from members("restored.report", type(restored.report))


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"learners {name}"
        for parameter in command.params:
            for spelling in parameter.opts:
                yield f"learners {name} {spelling} = {parameter.default!r}, required: {parameter.required}"


def config_keys():
    schema = json_schema()
    for section, definition in {"Config": schema, **schema["$defs"]}.items():
        for key, field in definition["properties"].items():
            yield f"{section}.{key} = {field.get('default')!r}"
            choices = [choice for each in (field, *field.get("anyOf", ())) for choice in each.get("enum", ())]
            yield from (f"{section}.{key}: {choice}" for choice in choices)
    yield from (f"name: {name}" for name in sorted({*registry.OPTIMIZERS, *registry.SCHEDULES} - {*registry.REFUSED}))
    for name in ("muon", "multi_step", "ema_warmup", "uniform_average", "power_ema"):
        factory = (registry.OPTIMIZERS | registry.SCHEDULES)[name]
        yield from (line for line in signature(name, factory) if ": _" not in line)
    for path in sorted(files.RECIPES.glob("*.yaml")):
        yield f"recipe {path.stem}: {json.dumps(learners.load_config(path.stem).to_dict(), sort_keys=True)}"


def offered():
    return [*exports(), *results(), *flags(), *config_keys()]


def became_optional(line, now):
    """A parameter that was required may gain a default. Every call that worked still does."""
    if line.endswith(", required: True"):
        return line.removesuffix("True") + "False" in now
    name, is_list, required = line.partition(": requires ")
    if not is_list:
        return " = " not in line and any(other.startswith(f"{line} = ") for other in now)
    lists = [other.removeprefix(name + is_list) for other in now if other.startswith(name + is_list)]
    return any(set(ast.literal_eval(each)) <= set(ast.literal_eval(required)) for each in lists)


def test_only_a_new_default_is_forgiven():
    now = {"f: a = 1", "f: b", "f: requires ['b']"}
    assert all(became_optional(line, now) for line in ("f: a", "f: requires ['a', 'b']"))
    assert not any(became_optional(line, now) for line in ("f: a = 2", "f: b = 2", "f: c", "f: requires ['a']"))


def is_same_recipe(line):
    """A record leaves out the defaults of its release, and spells out what has become one since."""
    name, _, config = line.removeprefix("recipe ").partition(": ")
    if not line.startswith("recipe "):
        return False
    return learners.load_config(json.loads(config)) == learners.load_config(name)


def test_the_breaks_are_exactly_those_that_the_changelog_names():
    """An entry there names the recorded lines that it breaks, each in a comment `<!-- was: LINE -->`."""
    (record,) = RECORDS.glob("*.txt")
    recorded, now = record.read_text().splitlines(), set(offered())
    assert len(recorded) > 500
    broken = [line for line in recorded if not (line in now or became_optional(line, now) or is_same_recipe(line))]
    broken = [line.partition(": ")[0] if line.startswith("recipe ") else line for line in broken]
    unreleased = CHANGELOG.read_text().split("\n## ")[1]
    assert sorted(broken) == sorted(re.findall(r"<!-- was: (.*?) -->", unreleased))


if __name__ == "__main__":
    RECORDS.mkdir(exist_ok=True)
    with (RECORDS / f"{sys.argv[1]}.txt").open("x") as file:
        file.writelines(f"{line}\n" for line in offered())
