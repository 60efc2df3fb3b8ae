"""Turns a YAML, JSON or TOML file into plain data, or says where it is broken."""

import io
import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from learners.errors import ConfigError, suggest

MAX_BYTES = 2**20
MAX_DEPTH = 50
MAX_NODES = 10_000
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep."
TOO_MANY = f"it holds, or its aliases expand to, too many values or too much text; the limit is {MAX_NODES:,} values."
MAY_BE_THOUSANDS = re.compile(r"(?<![\w.])[1-9]\d{0,2}\.000(?![\w.])")
"""Such a number stays text until it is known whether it counts something."""
ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u3000]")
HOLDS_ODD_SPACE = "holds a non-breaking space or its like, as text from a web page may. Use plain spaces."

_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")
_PACKAGE = Path(__file__).parent.parent
# The wheel holds the recipes inside the package; a checkout holds them beside it.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
_HINTS = {
    "unknown escape": "Put regexes in single quotes, where a backslash is just a backslash.",
    "escape": "Double each backslash.",
    "unacceptable character": "Save the file as UTF-8.",
    "can't decode": "Save the file as UTF-8.",
    r"character '\t'": "YAML does not allow a tab here. Use spaces.",
    "found undefined alias": "A value that starts with '*' or '&' needs quotes.",
    "scanning an a": "A value that starts with '*' or '&' needs quotes.",
    "single document": "Keep one document in a file.",
    "expected ',' or": "Inside {...} or [...], quote any value that holds a comma, a bracket, a '?' or a '${'.",
    "(char ": "JSON allows no trailing comma and no comments, and needs double quotes.",
}
"""By a phrase of the parser's message."""


def weight(value: object) -> int:
    """How many values one counts for, without those that it holds."""
    texts = value if isinstance(value, dict) else [value]
    return 1 + sum(len(text) // 200 for text in texts if isinstance(text, str))


def find(name: str, beside: Path = Path()) -> Path:
    """The file of that name, or else the shipped recipe."""
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    try:
        path = beside / Path(name).expanduser()
        if path.is_file():
            return path
    except (OSError, ValueError, RuntimeError):
        pass  # not even a possible file name
    if name in recipes:
        return recipes[name]
    raise ConfigError(f"'{name}' is neither a file nor a recipe. {suggest(name, recipes)}")


def read_file(path: Path) -> dict[Any, Any]:
    if path.suffix == ".py":
        raise ConfigError(
            f"{path}: a config is never imported. Import it yourself, and pass what `get_config()` gives."
        )
    parsers: dict[str, Callable[[bytes], Any]] = {".json": _parse_json, ".toml": _parse_toml}
    content = b""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError("larger than 1 MiB. Is it a config file?")
        data = parsers.get(path.suffix.lower(), parse_yaml)(content) if content.strip() else None
        if not data:
            raise ValueError("the file is empty. A config needs `rules` and `learners`.")
        if not isinstance(data, dict):
            raise ValueError(f"expected a mapping with `rules` and `learners`, got a {type(data).__name__}.")
    except RecursionError:
        raise ConfigError(f"{path}: {TOO_DEEP}") from None
    except (ValueError, OSError) as error:
        raise _broken(path, content.decode(errors="replace"), with_hint(error)) from None
    return data


def with_hint(error: Exception) -> str:
    hint = next((hint for phrase, hint in _HINTS.items() if phrase in str(error)), "")
    return f"{str(error).rstrip('.')}. {hint}" if hint else str(error)


def _broken(path: Path, text: str, problem: str) -> ConfigError:
    """Names first what pasting has left in the text. A parser takes an odd space for a letter, and fails later."""
    if text.lstrip().startswith("```"):
        return ConfigError(f"{path}: it starts with a Markdown fence. Remove the lines with ```.")
    for number, line in enumerate(text.split("\n"), start=1):
        if ODD_SPACE.search(line.partition("#")[0]):
            return ConfigError(f"{path}: line {number}: {HOLDS_ODD_SPACE}\n{path}: {problem}")
    return ConfigError(f"{path}: {problem}")


def _float(text: str) -> float | str:
    return text if MAY_BE_THOUSANDS.fullmatch(text) else float(text)


def _parse_toml(content: bytes) -> Any:
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    if _DEEP_KEY.search(text):  # the parser's memory grows with the square of a key's length
        raise ValueError(TOO_DEEP)
    if text.count(".") > 5 * MAX_NODES:
        raise ValueError(TOO_MANY)
    return tomllib.loads(text, parse_float=_float)


def _parse_json(content: bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_duplicates((key, "") for key, _ in pairs)
        return dict(pairs)

    return json.loads(content, object_pairs_hook=unique, parse_float=_float)


def parse_yaml(content: bytes | str) -> Any:
    try:
        return yaml.load(content, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"{_line(error.problem_mark)}{problem}.") from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _line(mark: Any) -> str:
    return f"line {mark.line + 1}: " if mark else ""


def _refuse_duplicates(keys: Iterable[tuple[str, str]]) -> None:
    """Each key comes with where it stands."""
    seen = set()
    for key, where in keys:
        if key in seen:
            raise ValueError(f"{where}found duplicate key {key}. Keep one of the two.")
        seen.add(key)


class _Loader(yaml.SafeLoader):
    """Refuses what YAML would misread or take long over. OmegaConf's own refuses chained merges before release 2.4."""

    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, self._nodes = self.peek_event(), self._nodes + 1
        where, tag = _line(event.start_mark), getattr(event, "tag", None)
        if self._nodes > MAX_NODES:
            raise ValueError(TOO_MANY)
        if tag:
            raise ValueError(f"{where}tags such as '{tag.replace('tag:yaml.org,2002:', '!!')}' are not allowed.")
        for pattern, problem in _MISREAD.items() if isinstance(event, yaml.ScalarEvent) and not event.style else ():
            if re.fullmatch(pattern, event.value):
                raise ValueError(f"{where}'{event.value}' would be read as {problem}")
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.MappingNode):
            keys = (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<")
            _refuse_duplicates((key.value, _line(key.start_mark)) for key in keys)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Of several `<<` in one mapping, PyYAML keeps only the last. Here they become one, in which later ones win."""
        merges = [pair for pair in node.value if pair[0].tag == "tag:yaml.org,2002:merge"]
        if len(merges) > 1:
            bases: list[yaml.Node] = []
            for _, base in reversed(merges):
                bases += base.value if isinstance(base, yaml.SequenceNode) else [base]
            joined = merges[0][0], yaml.SequenceNode("tag:yaml.org,2002:seq", bases)
            node.value = [joined, *(pair for pair in node.value if pair not in merges)]
        super().flatten_mapping(node)
        if len(node.value) > MAX_NODES:
            raise ValueError(TOO_MANY)

    def construct_float(self, node: yaml.ScalarNode) -> float | str:
        return node.value if MAY_BE_THOUSANDS.fullmatch(node.value) else self.construct_yaml_float(node)


_MISREAD = {
    r"[-+]?0[\d_]+": "an octal number. Write decimals with a point (0.001), group digits with '_' (10_000), and leave "
    "out leading zeros.",
    r"[-+]?\d[\d_]*(:[0-5]?\d)+(\.[\d_]*)?": "a number in base 60. Write a plain number, or quote the text.",
}
# `1e-4` is a number, and a date is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_float)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
