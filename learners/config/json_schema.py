"""The config's JSON Schema, for editors."""

from typing import Any

from learners.config import registry
from learners.config.schema import Config


def json_schema() -> dict[str, Any]:
    """Returns the schema that pydantic derives from `Config`, amended to describe a file as people write it."""
    schema = Config.model_json_schema()
    schema["description"] = "A config for `learners`."  # in place of the class's docstring, which is for Python
    _allow_extends(schema)
    _allow_short_forms(schema["$defs"])
    _add_examples(schema["$defs"]["Named"]["properties"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _allow_extends(schema: dict[str, Any]) -> None:
    """Adds the key `extends`. A file that extends another may leave anything out, so no key stays required."""
    schema["properties"]["extends"] = {"type": "string", "description": "A file or recipe that this one builds on."}
    del schema["required"]
    for section in schema["$defs"].values():
        section.pop("required", None)


def _allow_short_forms(sections: dict[str, Any]) -> None:
    """Allows a boolean in place of some sections, and a bare rate for `independent_decay`."""
    for section, key in (("Learner", "lookahead"), ("Learner", "kfac"), ("Skip", "spike")):
        sections[section]["properties"][key]["anyOf"].append({"type": "boolean"})
    decay = sections["Learner"]["properties"]["independent_decay"]
    rate = sections["IndependentDecay"]["properties"]["rate"]
    decay["anyOf"] += rate["anyOf"]


def _add_examples(properties: dict[str, Any]) -> None:
    """Gives an editor values to offer within `{name: ...}`."""
    names = {*registry.OPTIMIZERS, *registry.SCHEDULES} - {*registry.REFUSED}
    properties["name"]["examples"] = sorted(names)
    # Examples and no `enum`, since a registered optimizer may give `ns_dtype` another meaning.
    properties["ns_dtype"] = {
        "description": "For `muon` and `normuon`: the type of the Newton-Schulz iteration.",
        "examples": ["float32", "bfloat16"],
    }
