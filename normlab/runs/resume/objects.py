"""Whose code an object comes from, and what its attributes are. No code of the object's is run."""

import argparse
import contextlib
import dataclasses
import sys
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from normlab.runs.provenance.observing import libraries


def package_of(module: str) -> str:
    return str(module).partition(".")[0]


def is_users_module(module: str) -> bool:
    """Whether the module of this name is the user's, and not Python's, a library's or ours."""
    package = package_of(module)
    if package == "normlab":
        return False
    for name in (module, package):
        if file := attributes_of(sys.modules.get(name)).get("__file__"):
            return not libraries.is_installed(file)
    # With no file, it is built into Python, or it is a notebook or a script that runpy has run.
    return package not in sys.stdlib_module_names


def only_holds_attributes(kind: type) -> bool:
    """Whether the class only holds attributes for the user, wherever it was defined."""
    return kind in (SimpleNamespace, argparse.Namespace) or dataclasses.is_dataclass(kind)


def attributes_of(value: Any) -> dict[str, Any]:
    """The entries of the value's `__dict__`, and the slots that are filled."""
    attributes = {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for base in type(value).__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return attributes
