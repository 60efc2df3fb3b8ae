"""Turns a YAML, JSON or TOML file into plain data, or says where it is broken.

A config may come from anyone, so there are limits on its size, also once its aliases are written out.
"""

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
"""A number such as `10.000`. It stays text until its key is known: it is fine as a rate, but ambiguous as a count."""
ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u3000]")
"""A character that looks like a plain space, or is invisible."""
HOLDS_ODD_SPACE = "holds a non-breaking space or its like, as text from a web page may. Use plain spaces."

# A dotted TOML key of more than `MAX_DEPTH` parts, each of which is bare or quoted.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")
_PACKAGE = Path(__file__).parent.parent
# The wheel holds the recipes inside the package; a checkout holds them beside it.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
# Each hint follows a phrase of the parser's message. The first phrase that occurs decides.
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
# Unquoted values that YAML would read as something other than was meant, each with what it would become.
_MISREAD_SCALARS = {
    r"[-+]?0[\d_]+": "an octal number. Write decimals with a point (0.001), group digits with '_' (10_000), and leave "
    "out leading zeros.",
    r"[-+]?\d[\d_]*(:[0-5]?\d)+(\.[\d_]*)?": "a number in base 60. Write a plain number, or quote the text.",
}
_EXPONENT_NOTATION = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
_CHARACTERS_PER_NODE = 200


def node_count(value: object) -> int:
    """Returns how much a value counts towards `MAX_NODES`, without its children. Long text and keys count extra."""
    candidates = value.keys() if isinstance(value, dict) else [value]
    texts = [text for text in candidates if isinstance(text, str)]
    return 1 + sum(len(text) // _CHARACTERS_PER_NODE for text in texts)


def find(name: str, folder: Path = Path()) -> Path:
    """Returns the file of this name, relative to `folder`, or else the shipped recipe of this name."""
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    try:
        path = folder / Path(name).expanduser()
        if path.is_file():
            return path
    except (OSError, ValueError, RuntimeError):
        pass  # not even a possible file name
    if name in recipes:
        return recipes[name]
    raise ConfigError(f"'{name}' is neither a file nor a recipe. {suggest(name, recipes)}")


def read_file(path: Path) -> dict[Any, Any]:
    """Returns the mapping in a config file. A file is read as YAML unless its suffix is `.json` or `.toml`."""
    if path.suffix == ".py":
        raise ConfigError(
            f"{path}: a config is never imported. Import it yourself, and pass what `get_config()` gives."
        )
    content = b""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        return _parse_config(content, path.suffix.lower())
    except RecursionError:
        raise ConfigError(f"{path}: {TOO_DEEP}") from None
    except (ValueError, OSError) as error:
        text = content.decode(errors="replace")
        raise _broken_file_error(path, text, with_hint(error)) from None


def _parse_config(content: bytes, suffix: str) -> dict[Any, Any]:
    if len(content) > MAX_BYTES:
        raise ValueError("larger than 1 MiB. Is it a config file?")
    parsers: dict[str, Callable[[bytes], Any]] = {".json": _parse_json, ".toml": _parse_toml}
    parse = parsers.get(suffix, parse_yaml)
    data = parse(content) if content.strip() else None
    if not data:
        raise ValueError("the file is empty. A config needs `rules` and `learners`.")
    if not isinstance(data, dict):
        raise ValueError(f"expected a mapping with `rules` and `learners`, got a {type(data).__name__}.")
    return data


def with_hint(error: Exception) -> str:
    """Returns a parser's message, followed by the likely fix if one is known."""
    message = str(error)
    for phrase, hint in _HINTS.items():
        if phrase in message:
            return f"{message.rstrip('.')}. {hint}"
    return message


def _broken_file_error(path: Path, text: str, problem: str) -> ConfigError:
    """Returns the error for a file that cannot be parsed. It names first what pasting has left in the text.

    A parser takes an odd space for a letter, and fails only later, so its own message would mislead.
    """
    if text.lstrip().startswith("```"):
        return ConfigError(f"{path}: it starts with a Markdown fence. Remove the lines with ```.")
    for number, line in enumerate(text.split("\n"), start=1):
        without_comment = line.partition("#")[0]
        if ODD_SPACE.search(without_comment):
            return ConfigError(f"{path}: line {number}: {HOLDS_ODD_SPACE}\n{path}: {problem}")
    return ConfigError(f"{path}: {problem}")


def _parse_float(text: str) -> float | str:
    return text if MAY_BE_THOUSANDS.fullmatch(text) else float(text)


def _parse_toml(content: bytes) -> Any:
    # Read as a text file would be, which drops a byte order mark and unifies the line endings.
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    # The parser's memory grows with the square of a dotted key's length, so these limits come before it.
    if _DEEP_KEY.search(text):
        raise ValueError(TOO_DEEP)
    if text.count(".") > 5 * MAX_NODES:
        raise ValueError(TOO_MANY)
    return tomllib.loads(text, parse_float=_parse_float)


def _parse_json(content: bytes) -> Any:
    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_duplicates((key, "") for key, _ in pairs)
        return dict(pairs)

    return json.loads(content, object_pairs_hook=to_dict, parse_float=_parse_float)


def parse_yaml(content: bytes | str) -> Any:
    """Returns the data in a YAML document, or raises a `ValueError` with a message of one line."""
    try:
        return yaml.load(content, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(phrase for phrase in (error.context, error.problem) if phrase)
        raise ValueError(f"{_line_prefix(error.problem_mark)}{problem}.") from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _line_prefix(mark: Any) -> str:
    """Returns the start of a message about this position in a YAML document."""
    return f"line {mark.line + 1}: " if mark else ""


def _refuse_duplicates(keys: Iterable[tuple[str, str]]) -> None:
    """Refuses a key that occurs twice in a mapping. Each key comes with the start of a message about its line."""
    earlier_keys = set()
    for key, line_prefix in keys:
        if key in earlier_keys:
            raise ValueError(f"{line_prefix}found duplicate key {key}. Keep one of the two.")
        earlier_keys.add(key)


def _refuse_tags_and_misread_scalars(event: yaml.Event) -> None:
    line_prefix = _line_prefix(event.start_mark)
    tag = getattr(event, "tag", None)
    if tag:
        short_tag = tag.replace("tag:yaml.org,2002:", "!!")
        raise ValueError(f"{line_prefix}tags such as '{short_tag}' are not allowed.")
    if not isinstance(event, yaml.ScalarEvent) or event.style:  # a scalar with a style, such as quotes, is always text
        return
    for pattern, misreading in _MISREAD_SCALARS.items():
        if re.fullmatch(pattern, event.value):
            raise ValueError(f"{line_prefix}'{event.value}' would be read as {misreading}")


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses what would be misread, or would take long.

    OmegaConf's loader would not do, since it refuses chained merges before release 2.4.
    """

    _node_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise ValueError(TOO_MANY)
        _refuse_tags_and_misread_scalars(event)
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.MappingNode):
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
            _refuse_duplicates((key.value, _line_prefix(key.start_mark)) for key in keys)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Applies a mapping's merge keys, `<<`.

        Of several in one mapping, PyYAML keeps only the last. Here they become one, in which later ones win.
        """
        merges = [(key, value) for key, value in node.value if key.tag == "tag:yaml.org,2002:merge"]
        if len(merges) > 1:
            bases: list[yaml.Node] = []
            for _, base in reversed(merges):  # within one merge's list, earlier mappings win
                bases += base.value if isinstance(base, yaml.SequenceNode) else [base]
            merge_key, _ = merges[0]
            joined_merge = (merge_key, yaml.SequenceNode("tag:yaml.org,2002:seq", bases))
            other_pairs = [pair for pair in node.value if pair not in merges]
            node.value = [joined_merge, *other_pairs]
        super().flatten_mapping(node)
        if len(node.value) > MAX_NODES:
            raise ValueError(TOO_MANY)

    def construct_float(self, node: yaml.ScalarNode) -> float | str:
        return node.value if MAY_BE_THOUSANDS.fullmatch(node.value) else self.construct_yaml_float(node)


# Unlike in PyYAML, `1e-4` is a number, and a date stays text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_NOTATION, list("-+0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_float)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
