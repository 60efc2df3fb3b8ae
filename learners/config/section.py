"""The base class of every section of a config, and the containers that keep a loaded config from changing."""

from collections.abc import Mapping
from typing import Annotated, Any, NoReturn, Self

import pydantic

from learners.config import values


def reader(read: Any, json_type: Any) -> pydantic.PlainValidator:
    """Returns a validator that reads a field with `read` alone. `json_type` tells the JSON Schema what it accepts."""
    return pydantic.PlainValidator(read, json_schema_input_type=json_type)


Boolean = Annotated[bool, reader(values.boolean, bool | str)]


class Section(pydantic.BaseModel):
    """An immutable mapping that refuses unknown keys."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _read(cls, raw: Any, handler: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        """Validates a mapping, and reports its unknown keys together with its invalid values or its conflicts."""
        fields = cls.model_fields
        if not isinstance(raw, Mapping):
            required_first = sorted(fields, key=lambda key: not fields[key].is_required())
            raise ValueError(f"expected a mapping with keys such as {', '.join(required_first[:3])}; got {raw!r}.")

        unknown_keys = [key for key in raw if key not in fields]
        problems: list[values.Problem] = [((key,), values.unknown_key(key, fields)) for key in unknown_keys]
        known = {key: raw[key] for key in fields if key in raw}
        for key in known:
            if fields[key].default is None and values.is_none(known[key]):
                known[key] = None  # it may have been the text `None`
        try:
            section = handler(known)
        except pydantic.ValidationError as error:
            raise values.Problems(problems + values.located(error)) from None
        problems += [((key,), message) for key, message in section.conflicts()]
        if problems:
            raise values.Problems(problems)
        return section

    def conflicts(self) -> list[tuple[str, str]]:
        """Returns the keys that are valid alone but not beside the others, each with the reason."""
        return []


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("A config cannot be changed. Load it again with `overrides`, or from a changed `to_dict()`.")


class FrozenDict(dict[Any, Any]):
    """A dict that refuses every change."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[Any, Any]]]:
        # By default, `pickle` and `copy` would make an empty one and then fill it.
        return type(self), (dict(self),)


class FrozenList(list[Any]):
    """A list that refuses every change."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return type(self), (list(self),)


def freeze(value: Any) -> Any:
    """Returns a copy in which all dicts and lists are frozen."""
    if isinstance(value, dict):
        return FrozenDict({key: freeze(item) for key, item in value.items()})
    if isinstance(value, list):
        return FrozenList([freeze(item) for item in value])
    return value
