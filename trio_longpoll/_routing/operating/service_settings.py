"""The key ``_services/{service}``, whose value every router of the service applies at once."""

from collections.abc import Mapping
from typing import Any

import attrs

from ..._core.arguments import check_number, check_text
from ..settings import Ejection, Hedge, RetryBudget, Settings

_FIELDS = ["split", "drained", "models", *attrs.fields_dict(Settings)]
_OBJECTS = {"ejection": Ejection, "hedge": Hedge, "retry_budget": RetryBudget}
#: For these a null means "off". For the others it is the same as leaving them out.
_OPTIONAL = {"ejection", "hedge", "attempt_timeout"}
_COUNTS = {"max_queued_requests", "failures", "per_call", "reserve"}


@attrs.frozen
class ServiceSettings:
    """The value of the key, checked field by field."""

    #: The share of the calls for each version, in any unit.
    split: Mapping[str, float] | None = None
    drained: frozenset[str] = frozenset()
    #: Aliases: each is a name for the first of its models that has a usable replica.
    models: Mapping[str, tuple[str, ...]] = attrs.Factory(dict)
    #: Fields of ``Settings``, which win over a router's arguments.
    overrides: Mapping[str, Any] = attrs.Factory(dict)
    #: Fields that this release does not know: misspelt, or meant for a later one.
    unknown: tuple[str, ...] = ()
    #: What is wrong with each bad field. It is under "" if the value is no object at all.
    problems: Mapping[str, str] = attrs.Factory(dict)


def troubles_prefix(service: str) -> str:
    """Under this, each ``discover`` has a list of why its targets cannot be read, while any cannot.

    It is below the settings' key, so that whoever may read those may read it.
    """
    return f"_services/{service}/discover/"


def settings_key(service: str) -> str:
    return f"_services/{service}"


def read_settings(value: object, last: ServiceSettings | None = None) -> ServiceSettings:
    """Take each good field. A bad one is named in ``problems``, and stays as it is in ``last``."""
    last = last or ServiceSettings()
    try:
        fields = _as_object(value, "a service's settings")
    except TypeError as error:
        return attrs.evolve(last, problems={"": str(error)})
    before = {"split": last.split, "drained": last.drained, "models": last.models, **last.overrides}
    good: dict[str, Any] = {}
    problems = {}
    for name in _FIELDS:
        if name in fields and (fields[name] is not None or name in _OPTIONAL):
            try:
                good[name] = _read_field(name, fields[name])
            except (TypeError, ValueError) as error:
                problems[name] = str(error)
                if name in before:
                    good[name] = before[name]
    unknown = tuple(name for name in fields if name not in _FIELDS)
    split, drained = good.pop("split", None), good.pop("drained", frozenset())
    return ServiceSettings(split, drained, good.pop("models", {}), good, unknown, problems)


def _read_field(name: str, value: object) -> Any:
    if name == "split":
        return _read_split(value)
    if name == "drained":
        return _read_drained(value)
    if name == "models":
        return _read_aliases(value)
    return getattr(Settings(**{name: _read_setting(name, value)}), name)


def _as_object(value: object, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be an object, not {type(value).__name__}")
    return value


def _read_setting(name: str, value: object) -> Any:
    if name in _COUNTS and isinstance(value, float) and value.is_integer():
        return int(value)  # Some languages have only floats.
    if (kind := _OBJECTS.get(name)) is None or value is None:
        return value
    fields, known = _as_object(value, name), attrs.fields_dict(kind)
    for field in fields:
        if field not in known:
            raise ValueError(f"{name} has no field {field!r}; it has {', '.join(known)}")
    return kind(**{field: _read_setting(field, each) for field, each in fields.items()})


def _read_split(value: object) -> Mapping[str, float] | None:
    split = {
        check_text(version, "a version in split"): check_number(
            share, f"the share of {version!r} in split", 0, 1e15
        )
        for version, share in _as_object(value, "split").items()
    }
    if split and not any(split.values()):
        raise ValueError("split must give some version a share above 0")
    return split or None


def _read_drained(value: object) -> frozenset[str]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"drained must be a list of replica ids, not {type(value).__name__}")
    return frozenset(check_text(id, "each id in drained") for id in value)


def _read_aliases(value: object) -> Mapping[str, tuple[str, ...]]:
    aliases = {}
    for alias, given in _as_object(value, "models").items():
        models = [given] if isinstance(given, str) else given
        if not isinstance(models, list | tuple) or not models:
            raise TypeError(f'{alias!r} in models must be a list of models, such as ["large"]')
        aliases[check_text(alias, "an alias in models")] = tuple(
            check_text(model, f"each model of {alias!r}") for model in models
        )
    for alias, models in aliases.items():
        for each in models:  # A model may be an alias too, for itself and its fallbacks.
            if each not in aliases.get(each, [each]):
                raise ValueError(f"{alias!r} in models names the alias {each!r}; name models")
    return aliases
