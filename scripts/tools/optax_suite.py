"""Runs optax's own tests of its optimizers, with each optimizer built from a config through `as_optax()`.

    python -m scripts.tools.optax_suite [-k REGEX]

It prints a tally by kind of failure, and exits with 1 if a failure is of no known kind.
"""

import argparse
import collections
import functools
import importlib.util
import inspect
import re
import sys
import time
import traceback
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import optax

import learners

TEST_FILES = ("_src/alias_test.py", "contrib/_common_test.py")
PASSED, SKIPPED, UNKNOWN = "passed", "skipped by optax", "UNKNOWN"


class Kind(NamedTuple):
    """A failure that docs/from-optax.md explains. The regexes are for the case's name and for its error."""

    name: str
    case: str
    error: str


KINDS = (
    Kind("map_params", "", "ConfigError: `optax.tree.map_params` cannot .*learner.shardings"),
    Kind("inject_hyperparams", "inject_hyperparams", "ConfigError: .*cannot hold a traced number.*input: NAME"),
    Kind("tree.get with a bare array", "explicit_dtype", "AttributeError: 'dict' object has no attribute 'dtype'"),
    Kind("complex state types", "explicit_dtype.*complex64", "ConfigError: .*complex.*Leave the (key|type) out"),
    Kind("Sophia", "sophia", "ConfigError: .*'sophia' cannot work here.*optax.chain"),
    Kind("schedule_free_eval_params", "schedule_free", "AttributeError: .*learner.eval_variables"),
    Kind("Adadelta without a rate", "'adadelta', opt_kwargs={}", "ConfigError: .*Give a `learning_rate`"),
    Kind("no error for a small eps in float16", "eps_underflow_raises", "AssertionError: ValueError not raised"),
)


class FromConfig(optax.GradientTransformationExtraArgs):
    """A transformation that keeps its `optimizer` entry, so that a wrapper's config can hold it."""

    optimizer: dict[str, Any]


def config_of(optimizer: dict[str, Any]) -> dict[str, Any]:
    if optimizer["name"] != "muon":
        return {"rules": [{"learner": "main"}], "learners": {"main": {"optimizer": optimizer}}}
    # optax's Muon hands all but the matrices to AdamW. Here a rule does that.
    adamw = {"name": "adamw", "learning_rate": optimizer["learning_rate"], "weight_decay": 0, "nesterov": True}
    return {
        "rules": [{"ndim": 2, "learner": "main", "optional": True}, {"learner": "rest", "optional": True}],
        "learners": {
            "main": {"optimizer": optimizer, "optional": True},
            "rest": {"optimizer": adamw, "optional": True},
        },
    }


def from_config(name: str, factory: Callable[..., Any]) -> Callable[..., FromConfig]:
    """Stands in for one of optax's factories, with the same signature."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def build(*args: Any, **kwargs: Any) -> FromConfig:
        optimizer: dict[str, Any] = {"name": name}
        for argument, value in signature.bind(*args, **kwargs).arguments.items():
            if value is not signature.parameters[argument].default:
                optimizer[argument] = value.optimizer if isinstance(value, FromConfig) else value
        tx = FromConfig(*learners.CompositeLearner(config_of(optimizer)).as_optax())
        tx.optimizer = optimizer
        return tx

    return build


def with_our_factories(module: ModuleType) -> SimpleNamespace:
    members = dict(vars(module))
    for name, member in members.items():
        if callable(member) and name.islower() and name[0] != "_" and name != "schedule_free_eval_params":
            members[name] = from_config(name, member)
    return SimpleNamespace(**members)


def constant_schedule(value: float) -> dict[str, Any]:
    return {"name": "constant_schedule", "value": value}


def load_cases(file: str) -> Iterator[unittest.TestCase]:
    """The cases of one file of the installed optax, which get their optimizers from us."""
    path = Path(optax.__file__).parent / file
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    stand_ins = {
        "alias": with_our_factories(module.alias),
        "contrib": with_our_factories(optax.contrib),
        "_schedule": SimpleNamespace(constant_schedule=constant_schedule),
    }
    vars(module).update(stand_ins)
    for suite in unittest.defaultTestLoader.loadTestsFromModule(module):
        assert isinstance(suite, unittest.TestSuite)
        yield from (case for case in suite if isinstance(case, unittest.TestCase))


class Errors(unittest.TestResult):
    """Keeps the error of every subtest, so that a known failure cannot hide a later one."""

    def __init__(self) -> None:
        super().__init__()
        self.raised: list[BaseException] = []

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.raised.append(err[1])

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self.addError(test, err)


def kind_of(case_name: str, error: BaseException) -> str:
    message = f"{type(error).__name__}: {error}"
    for kind in KINDS:
        if re.search(kind.case, case_name) and re.search(kind.error, message, re.DOTALL):
            return kind.name
    return UNKNOWN


def run(case: unittest.TestCase) -> str:
    """The case's row in the tally. A failure of an unknown kind is printed."""
    result = Errors()
    case.run(result)
    kinds = [kind_of(case.id(), error) for error in result.raised]
    if UNKNOWN in kinds:
        print(f"{UNKNOWN}: {case.id()}", flush=True)
        traceback.print_exception(result.raised[kinds.index(UNKNOWN)], limit=-4, chain=False, file=sys.stdout)
        return UNKNOWN
    if kinds:
        return " and ".join(dict.fromkeys(kinds))
    return SKIPPED if result.skipped else PASSED


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", metavar="REGEX", help="run the cases whose name and parameters match it")
    pattern = parser.parse_args(arguments).k
    cases = [case for file in TEST_FILES for case in load_cases(file) if re.search(pattern, case.id())]
    if not cases:
        parser.error(f"No case matches '{pattern}'.")

    start = time.perf_counter()
    tally: collections.Counter[str] = collections.Counter()
    for number, case in enumerate(cases, 1):
        tally[run(case)] += 1
        if number % 100 == 0:
            print(f"{number} of {len(cases)} cases", file=sys.stderr)
            jax.clear_caches()  # compiled programs would fill the memory

    print(
        f"optax {optax.__version__}, jax {jax.__version__}: {len(cases)} cases in {time.perf_counter() - start:.0f} s"
    )
    for row, count in tally.most_common():
        print(f"{count:5}  {row}")
    return 1 if tally[UNKNOWN] else 0


if __name__ == "__main__":
    sys.exit(main())
