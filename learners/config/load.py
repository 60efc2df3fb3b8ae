"""From a file or a mapping to a `Config`: extends, overrides, interpolation, validation."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import pydantic
from omegaconf import OmegaConf

from learners.config import files, references, values
from learners.config.references import interpolate
from learners.config.schema import Config
from learners.errors import ConfigError, listing, suggest


class ConfigDict(Protocol):
    """That of ml_collections, which is no `Mapping`."""

    def items(self) -> Iterable[tuple[str, Any]]: ...


ConfigLike = Config | Mapping[str, Any] | ConfigDict | str | os.PathLike[str]
NamedMapping = tuple[str, dict[Any, Any]]
"""One of the mappings that merge into a config, with its name for messages."""


def load_config(source: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """Reads and validates a config.

    Args:
        source: a YAML, JSON or TOML file, the name of a shipped recipe, or a mapping of the same shape.
            Hydra's `DictConfig` and ml_collections' `ConfigDict` count as mappings.
        overrides: `key=value` texts such as `vars.lr=1e-3` or `rules[0].update=none`, applied in order.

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
    if references.is_mapping(source):
        sources = _sources("config", source, Path(), ())
    elif isinstance(source, str | os.PathLike):
        sources = _file_sources(files.find(os.fspath(source)), ())
    else:
        raise ConfigError(f"A config is a file name or a mapping, not a {type(source).__name__}.")

    name = sources[-1][0]
    raw: dict[Any, Any] = {}
    for _, mapping in sources:
        raw = _merge(raw, mapping)
    changes = [_override(raw, text) for text in overrides]
    sources += changes
    if OmegaConf.is_config(source):
        _refuse_late_overrides(source, raw, changes)
    try:
        config = _validate(raw, sources, name)
    except ConfigError as error:
        raise _with_likely_cause(error, sources) from None
    config._source = name
    return config


def _refuse_late_overrides(source: Any, raw: dict[Any, Any], overrides: list[NamedMapping]) -> None:
    """OmegaConf has resolved some references before the overrides came. Those are no longer in `raw`."""
    before, after = ("\n".join(_texts(data)) for data in (OmegaConf.to_container(source, resolve=False), raw))
    for name, mapping in overrides:
        for variable in mapping["vars"] if isinstance(mapping.get("vars"), dict) else ():
            use = re.compile(rf"\bvars\.{re.escape(str(variable))}(?![\w-])")
            if len(use.findall(before)) > len(use.findall(after)):
                raise ConfigError(f"{name} does not reach the references that Hydra resolves. Give Hydra the override.")


def _validate(raw: dict[Any, Any], sources: list[NamedMapping], name: str) -> Config:
    inner = [key for key, value in raw.items() if isinstance(value, dict) and value.keys() & {"rules", "extends"}]
    if inner and "rules" not in raw:
        raise ConfigError(
            f"{name}: there are no `rules` at the top, but `{inner[0]}` holds a config. "
            f"Pass that part alone, as in CompositeLearner(cfg.{inner[0]})."
        )
    resolved = interpolate(raw, name)
    try:
        return Config.model_validate(resolved, context=_context(resolved))
    except pydantic.ValidationError as error:
        problems = values.located(error)
    lines = [f"{_origin(sources, place) or name}: {values.dotted(place)}: {text}" for place, text in problems]
    raise ConfigError(listing(lines, limit=50, separator="\n"))


def _file_sources(path: Path, children: tuple[Path, ...]) -> list[NamedMapping]:
    if path.resolve() in children:
        raise ConfigError(f"`extends` runs in a cycle: {' -> '.join(p.name for p in (*children, path))}.")
    if len(children) > files.MAX_DEPTH:
        raise ConfigError(f"{path}: `extends` is {files.TOO_DEEP}")
    return _sources(str(path), files.read_file(path), path.parent, (*children, path.resolve()))


def _sources(name: str, data: object, folder: Path, children: tuple[Path, ...]) -> list[NamedMapping]:
    """The mapping and those that it extends, base first."""
    mapping = references.plain(data, name)
    mapping.pop("$schema", None)  # editors read it from JSON files
    base = mapping.pop("extends", None)
    if values.is_none(base):
        return [(name, mapping)]
    try:
        if not isinstance(base, str):
            raise ConfigError(f"expected the name of one file or recipe, got {base!r}.")
        path = files.find(base, folder)
    except ConfigError as error:
        raise ConfigError(f"{name}: extends: {error}") from None
    return [*_file_sources(path, children), (name, mapping)]


def _merge(base: Any, top: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    return base | {key: _merge(base.get(key), value) for key, value in top.items()}


def _override(raw: dict[Any, Any], text: str) -> NamedMapping:
    """Sets one value in place."""
    name = f"override '{text}'"
    dotted, equals, written = text.partition("=")
    keys = dotted.strip().replace("[", ".").replace("]", "").split(".")
    if not equals or not all(keys) or len(keys) > files.MAX_DEPTH:
        raise ConfigError(f"{name}: expected key=value, as in vars.lr=1e-3.")
    try:
        value = files.parse_yaml(f"value: {written}")["value"]
    except ValueError as error:
        raise ConfigError(f"{name}: {files.with_hint(error)}") from None
    known = raw["vars"] if isinstance(raw.get("vars"), dict) else {}
    if keys[0] == "vars" and len(keys) > 1 and keys[1] not in known:
        raise ConfigError(f"{name}: the config has no variable '{keys[1]}'. {suggest(keys[1], map(str, known))}")

    node: Any = raw
    place: list[Any] = []
    for depth, key in enumerate(keys, start=1):
        if isinstance(node, list) and not (key.isdecimal() and int(key) < len(node)):
            raise ConfigError(
                f"{name}: {values.dotted(place)} is a list of {len(node)}, and '{key}' is no index into it."
            )
        place.append(int(key) if isinstance(node, list) else key)
        child = node[place[-1]] if isinstance(node, list) else node.get(key)
        if depth == len(keys):
            node[place[-1]] = value
        elif not isinstance(child, dict | list):
            node[place[-1]] = {}
        node = node[place[-1]]
    for step in reversed(place):
        value = {step: value}
    return name, value


def _context(raw: dict[Any, Any]) -> dict[str, Any]:
    """What the validators need to know about the rest of the config."""

    def length(key: str, read: Callable[[object, int], int]) -> int | None:
        try:
            return None if values.is_none(raw.get(key)) else read(raw[key], 1)
        except ValueError:
            return 1000  # the key reports its own mistake; the durations that use it should not repeat it

    def default(value: object) -> float | None:
        try:
            return values.FINITE.check(values.number(value))
        except ValueError:
            return None

    learners, inputs = raw.get("learners"), raw.get("inputs")
    defaults = {name: default(value) for name, value in inputs.items()} if isinstance(inputs, dict) else {}
    epoch = length("updates_per_epoch", values.integer) or length("steps_per_epoch", values.integer)
    return {
        "scope": values.Scope(length("total_steps", values.Scope(steps_per_epoch=epoch).steps), epoch, defaults),
        "learners": [str(name) for name in learners] if isinstance(learners, dict) else [],
    }


def _origin(sources: list[NamedMapping], place: values.Location) -> str | None:
    """The last source that sets this key."""
    for name, node in reversed(sources):
        try:
            for key in place:
                node = node[key]
        except (KeyError, IndexError, TypeError):
            continue
        return name
    return None


def _with_likely_cause(error: ConfigError, sources: list[NamedMapping]) -> ConfigError:
    """A no-break space looks like any other, so the mistakes that follow from one would make no sense."""
    for name, mapping in sources:
        text = next((text for text in _texts(mapping) if files.ODD_SPACE.search(text)), None)
        if text is not None:
            return ConfigError(f"{name}: {text!r} {files.HOLDS_ODD_SPACE}\n{error}")
    return error


def _texts(node: Any) -> Iterator[str]:
    """Keys and values."""
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for child in [*node, *node.values()] if isinstance(node, dict) else node:
            yield from _texts(child)
