"""MaxText's own train.py, with a learner as its optimizer. All other arguments are MaxText's.

python examples/in_maxtext.py --learner maxtext_muon run_name=my_run model_name=llama2-7b ...
"""

import argparse
import copy
import functools
import sys

import jax
from absl import app
from flax import nnx
from maxtext.common import checkpointing
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train

import learners

load_as_maxtext_does = checkpointing.load_state_if_possible


def make_learner(recipe):
    config = learners.load_config(recipe, ["vars.rate={name: maxtext}"])
    if config.learners == learners.load_config(recipe).learners:
        sys.exit(f"{recipe} would ignore MaxText's schedule. Give its learners `learning_rate: '${{vars.rate}}'`.")
    return learners.CompositeLearner(config)


def get_optimizer(recipe, config, schedule, model=None, mesh=None):
    learners.register("maxtext", lambda: schedule)  # so that the rate in MaxText's log is the one in use
    return make_learner(recipe).as_optax()


def load_state(recipe, migrate, manager, data, params_path, state_path, gigabytes, abstract, *args, **kwargs):
    """Lets MaxText restore all but the optimizer's state, and adopts that.

    MaxText restores by key, and starts afresh whatever it does not find. After an edit of the config, or in a run that
    began with MaxText's own optimizer, that would be the moments and the averages.
    """
    step = manager and checkpointing.latest_step(manager)
    path = state_path if step is None else manager.directory / str(step)
    if not path:
        return load_as_maxtext_does(manager, data, params_path, state_path, gigabytes, abstract, *args, **kwargs)

    others = copy.deepcopy(abstract)
    wanted = nnx.to_pure_dict(others["optimizer"].pop("opt_state"))
    restored, params = load_as_maxtext_does(manager, data, params_path, state_path, gigabytes, others, *args, **kwargs)
    if restored is None:  # `load_parameters_path` has taken precedence
        return restored, params

    weights = nnx.filter_state(restored["items"]["model"], nnx.Param)
    state = make_learner(recipe).adopt(weights, path, migrate)
    arrays = nnx.to_pure_dict(nnx.state(state))
    if jax.tree.structure(arrays) != jax.tree.structure(wanted):
        sys.exit("Some leaves of one learner need a count of their own, and MaxText has no room. Give them a learner.")
    placed = jax.tree.map(lambda array, like: jax.device_put(array, like.sharding), arrays, wanted)
    restored["items"]["optimizer"]["opt_state"] = placed
    return restored, params


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--learner", default="maxtext", help="a recipe, or a file that extends one")
    parser.add_argument("--migrate", action="store_true", help="resume even if some state is dropped or starts afresh")
    options, for_maxtext = parser.parse_known_args(argv)
    optimizers.get_optimizer = functools.partial(get_optimizer, options.learner)
    checkpointing.load_state_if_possible = functools.partial(load_state, options.learner, options.migrate)
    app.run(train.main, [parser.prog, *for_maxtext])


if __name__ == "__main__":
    main(sys.argv[1:])
