"""Turns a YAML, JSON or TOML file into plain data, or says where it is broken."""

import codecs
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from learners.errors import ConfigError, suggest

MAX_BYTES = 2**20
MAX_DEPTH = 50
MAX_NODES = 10_000
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep."
MAY_BE_THOUSANDS = re.compile(r"(?<![\w.])[1-9]\d{0,2}\.000(?![\w.])")
"""Such a number stays text until it is known whether it counts something."""
ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u3000]")
HOLDS_ODD_SPACE = "holds a non-breaking space or its like, as text from a web page may. Use plain spaces."

_PACKAGE = Path(__file__).parent.parent
# The wheel holds the recipes inside the package; a checkout holds them beside it.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
_ENCODINGS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_QUOTE_HINT = "Put regexes in single quotes, where a backslash is just a backslash."
_YAML_HINTS = {
    "unknown escape": _QUOTE_HINT,
    "duplicate key": "Keep one of the two.",
    "alias": "A value that starts with '*' or '&' needs quotes.",
    "single document": "Keep one document in a file.",
    "expected ',' or": "Inside {...} or [...], quote any value that holds a comma, a bracket, a '?' or a '${'.",
}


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
    parsers: dict[str, Callable[[str], Any]] = {".json": _parse_json, ".toml": _parse_toml}
    parse = parsers.get(path.suffix.lower(), parse_yaml)
    if path.suffix == ".py":
        raise ConfigError(
            f"{path}: a config is never imported. Import it yourself, and pass what `get_config()` gives."
        )
    text = ""
    try:
        text = _text(path)
        data = parse(text) if text.strip() else None
    except RecursionError:
        raise ConfigError(f"{path}: {TOO_DEEP}") from None
    except (ValueError, OSError) as error:
        problem = str(error)
        if parse is not parse_yaml and "escape" in problem.lower():
            problem += ". Double each backslash."
        raise _broken(path, text, problem) from None
    if not data:
        raise ConfigError(f"{path}: the file is empty. A config needs `rules` and `learners`.")
    if not isinstance(data, dict):
        raise _broken(path, text, f"expected a mapping with `rules` and `learners`, got a {type(data).__name__}.")
    return data


def _broken(path: Path, text: str, problem: str) -> ConfigError:
    """Names first what pasting has left in the text. A parser takes an odd space for a letter, and fails later."""
    if text.lstrip().startswith("```"):
        return ConfigError(f"{path}: it starts with a Markdown fence. Remove the lines with ```.")
    for number, line in enumerate(text.split("\n"), start=1):
        if ODD_SPACE.search(line.partition("#")[0]):
            return ConfigError(f"{path}: line {number}: {HOLDS_ODD_SPACE}\n{path}: {problem}")
    return ConfigError(f"{path}: {problem}")


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("larger than 1 MiB. Is it a config file?")
    # Without a byte order mark, UTF-16 shows in the zero byte of its first character.
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(b"\0", 0, 2), "utf-8-sig")
    encoding = next((name for mark, name in _ENCODINGS if data.startswith(mark)), unmarked)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line}: not valid {error.encoding.upper()}. Save the file as UTF-8.") from None


def _float(text: str) -> float | str:
    return text if MAY_BE_THOUSANDS.fullmatch(text) else float(text)


def _parse_toml(text: str) -> Any:
    return tomllib.loads(text, parse_float=_float)


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise ValueError(f"found duplicate key {key}. Keep one of the two.")
            mapping[key] = value
        return mapping

    try:
        return json.loads(text, object_pairs_hook=unique, parse_float=_float)
    except json.JSONDecodeError as error:
        raise ValueError(_describe_json(error)) from None


def _describe_json(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return f"line {error.lineno}: JSON does not allow comments. Remove this one, or write the config in YAML."
    # Python 3.13 points at the comma, and earlier ones at the bracket.
    if re.match(r",\s*[]}]", rest) or (before.endswith(",") and rest.startswith(("]", "}"))):
        line = error.lineno if rest.startswith(",") else before.count("\n") + 1
        return f"line {line}: JSON does not allow a trailing comma before a closing bracket. Remove it."
    if rest.startswith("'"):
        return f"line {error.lineno}: JSON needs double quotes, not single ones."
    return str(error)


class _Loader(yaml.SafeLoader):
    """Reads `1e-4` as a number, and a date as text. OmegaConf's own refuses chained merges before release 2.4."""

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

    def construct_float(self, node: yaml.ScalarNode) -> float | str:
        return node.value if MAY_BE_THOUSANDS.fullmatch(node.value) else self.construct_yaml_float(node)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_float)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(text: str) -> Any:
    try:
        _screen(text)
        _screen_aliases(yaml.compose(text, Loader=_Loader))
        return yaml.load(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(_describe(error, text)) from None
    except yaml.YAMLError as error:
        raise ValueError(f"not text that YAML can hold: {' '.join(str(error).split())}.") from None


def _screen(text: str) -> None:
    """Refuses what YAML would accept but misread, or take long over."""
    keys: list[set[str] | None] = []  # for each open collection: a mapping's keys so far, or None for a list
    counts: list[int] = []
    for index, event in enumerate(yaml.parse(text, Loader=yaml.SafeLoader)):
        where = f"line {event.start_mark.line + 1}" if event.start_mark else "line 1"
        if index > 2 * MAX_NODES:
            raise ValueError(f"holds more than {MAX_NODES:,} values.")
        tag = getattr(event, "tag", None)
        if tag:
            raise ValueError(f"{where}: tags such as '{tag.replace('tag:yaml.org,2002:', '!!')}' are not allowed.")
        if isinstance(event, yaml.ScalarEvent):
            _screen_scalar(event, where, keys[-1] if keys and counts[-1] % 2 == 0 else None)
        if isinstance(event, yaml.NodeEvent) and counts:
            counts[-1] += 1
        if isinstance(event, yaml.CollectionStartEvent):
            keys.append(set() if isinstance(event, yaml.MappingStartEvent) else None)
            counts.append(0)
            if len(keys) > MAX_DEPTH:
                raise ValueError(f"{where}: {TOO_DEEP}")
        elif isinstance(event, yaml.CollectionEndEvent):
            del keys[-1], counts[-1]


def _screen_aliases(root: yaml.Node | None) -> None:
    """Counts the values with each alias written out."""
    waiting, count = [root], 1
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            is_mapping = isinstance(node, yaml.MappingNode)
            children = [child for pair in node.value for child in pair] if is_mapping else node.value
            waiting += children
            count += len(children)
        if count > MAX_NODES:
            raise ValueError(f"it holds, or its aliases expand to, too many values; the limit is {MAX_NODES:,}.")


def _screen_scalar(event: yaml.ScalarEvent, where: str, siblings: set[str] | None) -> None:
    if event.style is None and re.fullmatch(r"[-+]?0[\d_]+", event.value):
        raise ValueError(
            f"{where}: '{event.value}' would be read as an octal number. Write decimals with a point (0.001), "
            "group digits with '_' (10_000), and leave out leading zeros."
        )
    if event.style is None and re.fullmatch(r"[-+]?\d[\d_]*(:[0-5]?\d)+(\.[\d_]*)?", event.value):
        raise ValueError(
            f"{where}: '{event.value}' would be read as a number in base 60. Write a plain number, or quote the text."
        )
    if siblings is not None and event.value != "<<":
        if event.value in siblings:
            raise ValueError(f"{where}: found duplicate key {event.value}. Keep one of the two.")
        siblings.add(event.value)


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    problem = ", ".join(filter(None, [error.context, error.problem]))
    source = "".join(text.split("\n")[line : line + 1])
    if "\t" in source:
        return f"line {line + 1}: YAML does not allow a tab here. Use spaces."
    hint = next((hint for cause, hint in _YAML_HINTS.items() if cause in problem), "Check its indentation and quotes.")
    return f"line {line + 1}: {problem}. {hint}"
