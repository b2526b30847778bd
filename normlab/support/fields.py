"""Look into a dataclass of flags: its fields, and the same in groups for --help."""

import contextlib
import copy
import dataclasses
import functools
from typing import Annotated, Any, get_type_hints

import docstring_parser
import tyro


@functools.cache
def fields_of(kind: Any) -> dict[Any, tuple[Any, Any]]:
    """Each field's annotation and its `dataclasses.Field`, by name."""
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: (hints[field.name], field) for field in dataclasses.fields(kind)}


def values_of(flags: Any) -> dict[str, Any]:
    """Each field's value by name. `dataclasses.asdict` would fail to copy some enums in 3.11.2."""
    return {field.name: getattr(flags, field.name) for field in dataclasses.fields(flags)}


def in_groups(kind: Any) -> Any:
    """The same flags in nested dataclasses, since tyro's --help draws a box for each of those.

    The class's `help_groups` maps the first field of each group to the group's title. The fields
    that a user's subclass adds are a group of their own.
    """
    help_texts = _help_texts(kind)
    ours = next(one for one in kind.__mro__ if "help_groups" in vars(one))
    groups: dict[str, list[Any]] = {title: [] for title in ours.help_groups.values()}
    title = ""
    for name, (annotation, field) in fields_of(kind).items():
        title = ours.help_groups.get(name, title) if name in fields_of(ours) else "your_own"
        help_text = tyro.conf.arg(help=help_texts.get(name), prefix_name=False)
        described = Annotated[annotation, help_text]  # type: ignore[valid-type]
        groups.setdefault(title, []).append((name, described, copy.copy(field)))
    nested = [
        (title, dataclasses.make_dataclass(title, own, namespace={"__doc__": " "}))
        for title, own in groups.items()
    ]
    return dataclasses.make_dataclass("Help", nested, namespace={"__doc__": kind.__doc__})


def _help_texts(kind: Any) -> dict[str, str | None]:
    """The docstring under each field, in this class or in the one that it has the field from."""
    texts = {}
    for ancestor in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        with contextlib.suppress(TypeError, OSError):  # a class that has no source file
            for field in docstring_parser.parse_from_object(ancestor).params:
                texts[field.arg_name] = field.description
    return texts
