"""Turns a file or a mapping into a `Config`.

A config is merged from *layers*: the files that it extends, base first, then the config itself, then each override.
The merged mapping has its references resolved and is validated. A mistake is named by the last layer that set its key.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pydantic
from omegaconf import OmegaConf

from learners.config import files, mappings, references, values
from learners.config.schema import Config
from learners.errors import ConfigError, listing, suggest


class ConfigDict(Protocol):
    """The `ConfigDict` of ml_collections, which is not a `Mapping`."""

    def items(self) -> Iterable[tuple[str, Any]]: ...


ConfigLike = Config | Mapping[str, Any] | ConfigDict | str | os.PathLike[str]


class _Layer(NamedTuple):
    """One of the mappings that merge into a config, with its name for messages."""

    name: str
    mapping: dict[Any, Any]


def load_config(source: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """Reads and validates a config.

    Args:
        source: a YAML, JSON or TOML file, the name of a shipped recipe, or a mapping of the same shape.
            Hydra's `DictConfig` and ml_collections' `ConfigDict` count as mappings. A `Config` is returned as it is,
            and takes no overrides.
        overrides: `key=value` texts such as `vars.lr=1e-3` or `rules[0].update=none`, applied in order.

    Returns:
        The config, with its references and durations resolved.

    Raises:
        ConfigError: with every mistake found, each named by file and key.

    Example:
        >>> import learners
        >>> learners.load_config("default", ["total_steps=1000"]).total_steps
        1000
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if isinstance(source, Config):
        if overrides:
            raise ConfigError("A loaded config has its variables and durations resolved. Override its file instead.")
        return source

    layers = _read_layers(source)
    name = layers[-1].name
    raw: dict[Any, Any] = {}
    for layer in layers:
        raw = _merge(raw, layer.mapping)
    defined_averages = _defined_averages(layers)
    override_layers = [_apply_override(raw, text) for text in overrides]
    layers += override_layers
    _drop_removed_averages(raw, defined_averages)
    if OmegaConf.is_config(source):
        _refuse_late_overrides(source, raw, override_layers)

    try:
        config = _validate(raw, layers, name)
    except ConfigError as error:
        raise _with_likely_cause(error, layers) from None
    config._source = name
    return config


def _read_layers(source: object) -> list[_Layer]:
    if mappings.is_mapping(source):
        return _layers_of_mapping("config", source, folder=Path(), extended_by=())
    if isinstance(source, str | os.PathLike):
        return _layers_of_file(files.find(os.fspath(source)), extended_by=())
    raise ConfigError(f"A config is a file name or a mapping, not a {type(source).__name__}.")


def _layers_of_file(path: Path, extended_by: tuple[Path, ...]) -> list[_Layer]:
    """Returns the file and all that it extends, base first. `extended_by` holds the files that led to this one."""
    if path.resolve() in extended_by:
        cycle = " -> ".join(file.name for file in (*extended_by, path))
        raise ConfigError(f"`extends` runs in a cycle: {cycle}.")
    if len(extended_by) > files.MAX_DEPTH:
        raise ConfigError(f"{path}: `extends` is {files.TOO_DEEP}")
    data = files.read_file(path)
    return _layers_of_mapping(str(path), data, path.parent, (*extended_by, path.resolve()))


def _layers_of_mapping(name: str, data: object, folder: Path, extended_by: tuple[Path, ...]) -> list[_Layer]:
    """Returns the mapping and all that it extends, base first. Its `extends` is relative to `folder`."""
    mapping = mappings.plain_copy(data, name)
    mapping.pop("$schema", None)  # editors read it from JSON files
    base = mapping.pop("extends", None)
    layer = _Layer(name, mapping)
    if values.is_none(base):
        return [layer]
    if not isinstance(base, str):
        raise ConfigError(f"{name}: extends: expected the name of one file or recipe, got {base!r}.")
    try:
        base_path = files.find(base, folder)
    except ConfigError as error:
        raise ConfigError(f"{name}: extends: {error}") from None
    return [*_layers_of_file(base_path, extended_by), layer]


def _merge(base: Any, top: Any) -> Any:
    """Merges two dicts key by key. Any other value, also a list, replaces the base's."""
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    return base | {key: _merge(base.get(key), value) for key, value in top.items()}


def _defined_averages(layers: list[_Layer]) -> set[Any]:
    """Returns the names of the averages for which some layer has settings."""
    names = set()
    for _, mapping in layers:
        averages = _mapping_at(mapping, "averages")
        names |= {name for name, average in averages.items() if isinstance(average, dict)}
    return names


def _drop_removed_averages(raw: dict[Any, Any], defined_averages: set[Any]) -> None:
    """Drops each average that one layer defines and a later one sets to null. Any other null stays a mistake."""
    averages = _mapping_at(raw, "averages")
    for name in defined_averages & averages.keys():
        if values.is_none(averages[name]):
            del averages[name]


def _apply_override(raw: dict[Any, Any], text: str) -> _Layer:
    """Applies a `key=value` text to `raw` in place, and returns a layer that holds just this value."""
    name = f"override '{text}'"
    keys, value = _parse_override(text, name)
    variables = _mapping_at(raw, "vars")
    if keys[0] == "vars" and len(keys) > 1 and keys[1] not in variables:
        variable_names = [str(variable) for variable in variables]
        raise ConfigError(f"{name}: the config has no variable '{keys[1]}'. {suggest(keys[1], variable_names)}")

    place = _set_value(raw, keys, value, name)
    nested = value
    for key in reversed(place):
        nested = {key: nested}
    return _Layer(name, nested)


def _parse_override(text: str, name: str) -> tuple[list[str], Any]:
    """Splits a text such as `rules[0].update=none` into its keys, and its value read as YAML."""
    dotted_key, equals_sign, written_value = text.partition("=")
    keys = dotted_key.strip().replace("[", ".").replace("]", "").split(".")
    if not equals_sign or not all(keys) or len(keys) > files.MAX_DEPTH:
        raise ConfigError(f"{name}: expected key=value, as in vars.lr=1e-3.")
    try:
        return keys, files.parse_yaml(f"value: {written_value}")["value"]
    except ValueError as error:
        raise ConfigError(f"{name}: {files.with_hint(error)}") from None


def _set_value(raw: dict[Any, Any], keys: list[str], value: Any, name: str) -> values.Location:
    """Sets a nested value, and adds the mappings that are missing on the way. Returns the place of the value."""
    node: Any = raw
    place: list[str | int] = []
    for depth, text in enumerate(keys, start=1):
        key: str | int = text
        if isinstance(node, list):
            if not text.isdecimal() or int(text) >= len(node):
                raise ConfigError(
                    f"{name}: {values.dotted(place)} is a list of {len(node)}, and '{text}' is no index into it."
                )
            key = int(text)
            child = node[key]
        else:
            child = node.get(key)
        if depth == len(keys):
            node[key] = value
        elif not isinstance(child, dict | list):
            node[key] = {}
        place.append(key)
        node = node[key]
    return tuple(place)


def _mapping_at(mapping: dict[Any, Any], key: str) -> dict[Any, Any]:
    """Returns the mapping under a key, or an empty one if there is none."""
    child = mapping.get(key)
    return child if isinstance(child, dict) else {}


def _refuse_late_overrides(source: Any, raw: dict[Any, Any], overrides: list[_Layer]) -> None:
    """Refuses an override of a variable that comes too late for some references to it.

    OmegaConf has already resolved such references, so they occur in `source` but no longer in `raw`.
    """
    source_text = "\n".join(_all_texts(OmegaConf.to_container(source, resolve=False)))
    raw_text = "\n".join(_all_texts(raw))
    for name, mapping in overrides:
        for variable in _mapping_at(mapping, "vars"):
            reference = re.compile(rf"\bvars\.{re.escape(str(variable))}(?![\w-])")
            if len(reference.findall(source_text)) > len(reference.findall(raw_text)):
                raise ConfigError(f"{name} does not reach the references that Hydra resolves. Give Hydra the override.")


def _validate(raw: dict[Any, Any], layers: list[_Layer], name: str) -> Config:
    _refuse_enclosing_settings(raw, name)
    resolved = references.interpolate(raw, name)
    try:
        return Config.model_validate(resolved, context=_validation_context(resolved))
    except pydantic.ValidationError as error:
        problems = values.located(error)
    lines = []
    for place, message in problems:
        origin = _last_layer_with(layers, place) or name
        lines.append(f"{origin}: {values.dotted(place)}: {message}")
    raise ConfigError(listing(lines, limit=50, separator="\n"))


def _refuse_enclosing_settings(raw: dict[Any, Any], name: str) -> None:
    """Refuses a program's whole settings, of which the config is only one part."""
    if "rules" in raw:
        return
    for key, value in raw.items():
        if isinstance(value, dict) and ("rules" in value or "extends" in value):
            raise ConfigError(
                f"{name}: there are no `rules` at the top, but `{key}` holds a config. "
                f"Pass that part alone, as in CompositeLearner(cfg.{key})."
            )


def _validation_context(raw: dict[Any, Any]) -> dict[str, Any]:
    """Returns what the validator of one key needs to know about the rest of the config.

    Nothing is refused here, since each of these keys reports its own mistake when it is validated.
    """
    steps_per_epoch = _peek_length(raw.get("updates_per_epoch"), values.integer)
    if steps_per_epoch is None:
        steps_per_epoch = _peek_length(raw.get("steps_per_epoch"), values.integer)
    epoch_scope = values.Scope(steps_per_epoch=steps_per_epoch)
    total_steps = _peek_length(raw.get("total_steps"), epoch_scope.steps)

    input_defaults = {}
    if isinstance(raw.get("inputs"), dict):
        input_defaults = {name: _peek_default(value) for name, value in raw["inputs"].items()}
    learner_names = []
    if isinstance(raw.get("learners"), dict):
        learner_names = [str(name) for name in raw["learners"]]
    return {"scope": values.Scope(total_steps, steps_per_epoch, input_defaults), "learners": learner_names}


def _peek_length(value: object, read: Callable[[object, int], int]) -> int | None:
    """Returns the length of an epoch or of the run, or None if it is not set."""
    if values.is_none(value):
        return None
    try:
        return read(value, 1)
    except ValueError:
        return 1000  # a stand-in, so that the durations that use this length do not repeat its mistake


def _peek_default(value: object) -> float | None:
    """Returns an input's default, or None if it is invalid."""
    try:
        return values.FINITE.check(values.number(value))
    except ValueError:
        return None


def _last_layer_with(layers: list[_Layer], place: values.Location) -> str | None:
    """Returns the name of the last layer that sets the key at this place."""
    for name, node in reversed(layers):
        try:
            for key in place:
                node = node[key]
        except (KeyError, IndexError, TypeError):
            continue
        return name
    return None


def _with_likely_cause(error: ConfigError, layers: list[_Layer]) -> ConfigError:
    """Starts the error with the first text that holds a non-breaking space, if there is one.

    Such a space looks like any other, so the mistakes that follow from it would make no sense by themselves.
    """
    for name, mapping in layers:
        for text in _all_texts(mapping):
            if files.ODD_SPACE.search(text):
                return ConfigError(f"{name}: {text!r} {files.HOLDS_ODD_SPACE}\n{error}")
    return error


def _all_texts(node: Any) -> Iterator[str]:
    """Yields every key and value in plain data that is text."""
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict):
        for child in (*node.keys(), *node.values()):
            yield from _all_texts(child)
    elif isinstance(node, list):
        for child in node:
            yield from _all_texts(child)
