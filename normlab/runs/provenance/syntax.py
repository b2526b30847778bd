"""What a piece of Python source says, apart from how it is written: its hash, and its names."""

import ast
import functools
import hashlib
from typing import Any


@functools.lru_cache(maxsize=256)
def meaning_hash(source: bytes) -> str:
    """A hash that ignores comments, docstrings, formatting and the version of Python."""
    return hashlib.sha256(ascii(_outline(parsed(source))).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=64)
def parsed(source: bytes) -> Any:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # a module that is never imported may be broken
        return ast.Constant(source)


def _outline(node: Any) -> Any:
    """A tree as plain lists, without its empty fields.

    `ast.dump` differs between versions of Python, whose new fields are empty unless used.
    """
    if isinstance(node, list):
        return [_outline(one) for one in node if not _says_nothing(one)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.JoinedStr):  # some versions put empty pieces into an f-string
        return ["f", *(_outline(one) for one in node.values if getattr(one, "value", None) != "")]
    fields = {name: _outline(value) for name, value in ast.iter_fields(node) if name != "kind"}
    fields["is_lazy"] = fields.get("is_lazy") or None  # Python 3.15 gives each import a 0
    used = [(name, value) for name, value in fields.items() if value not in (None, [])]
    return [type(node).__name__, *sorted(used)]


def _says_nothing(node: Any) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)


def names_in(source: bytes) -> set[tuple[str, str]]:
    """The names that a source imports or takes with a dot, each after the package that it is from.

    Both `from normlab import MLP` and `normlab.MLP` give `("normlab", "MLP")`. The package is
    empty where the source does not plainly name one.
    """
    nodes = list(ast.walk(parsed(source)))
    renamed = {one.asname: one.name for one in nodes if isinstance(one, ast.alias) and one.asname}
    found: set[tuple[str, str]] = set()
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                found |= {("", alias.name) for alias in aliases}
            case ast.ImportFrom(module=module, names=aliases):
                package = (module or "").partition(".")[0]
                found |= {(package, alias.name) for alias in aliases}
            case ast.Attribute(value=ast.Name(id=owner), attr=name):
                found.add((renamed.get(owner, owner), name))
            case ast.Attribute(attr=name):
                found.add(("", name))
    return found
