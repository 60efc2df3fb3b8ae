"""The config's JSON Schema, for editors."""

from typing import Any

from learners.config import registry
from learners.config.schema import Config


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    schema["description"] = "A config for `learners`."  # in place of the class's docstring, which is for Python
    schema["properties"]["extends"] = {"type": "string", "description": "A file or recipe that this one builds on."}
    del schema["required"]  # a file that extends another may leave anything out
    for section in schema["$defs"].values():
        section.pop("required", None)
    for section, key in (("Learner", "lookahead"), ("Learner", "kfac"), ("Skip", "spike")):
        schema["$defs"][section]["properties"][key]["anyOf"].append({"type": "boolean"})
    decay = schema["$defs"]["Learner"]["properties"]["independent_decay"]
    decay["anyOf"] += schema["$defs"]["IndependentDecay"]["properties"]["rate"]["anyOf"]
    names = sorted({*registry.OPTIMIZERS, *registry.SCHEDULES} - {*registry.REFUSED})
    schema["$defs"]["Named"]["properties"]["name"]["examples"] = names
    # Examples and no `enum`, since a registered optimizer may give the name another meaning.
    schema["$defs"]["Named"]["properties"]["ns_dtype"] = {
        "description": "For `muon` and `normuon`: the type of the Newton-Schulz iteration.",
        "examples": ["float32", "bfloat16"],
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
