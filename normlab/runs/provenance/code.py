"""Which code makes a run: its script, the user's modules, and our files that define training.

Our training files are **shipped** while they are as `make ship` last recorded them. Shipped files
are no part of a version, so an upgrade of normlab is no edit.
"""

import ast
import functools
import hashlib
import inspect
import json
import marshal
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from normlab.runs.provenance import imports, notebooks, syntax
from normlab.runs.provenance.observing import libraries, opens, sources
from normlab.runs.settings import Settings
from normlab.support.cli import UserError

ROOT = Path(__file__).resolve().parents[3]
SHIPPED = ROOT / "normlab/runs/shipped.json"  # the hashes of each of our training files
UNEDITED = "unedited"  # the version of our own trainers, in every release
CELLS = "notebook_cells.py"

_SHIPPED_HASHES = json.loads(SHIPPED.read_bytes())
_SHARED = ["normlab/adam.py", "normlab/kernels/*.py"]
_TRAINING_FILES = {
    "clamp": [*_SHARED, "normlab/clamp/*.py", "normlab/kernels/clamp/*.py"],
    "ngpt": [*_SHARED, "normlab/ngpt/*.py", "normlab/kernels/ngpt/*.py", "normlab/*/*/corpus.py"],
}
# A user's own loop depends on an experiment's files if it takes one of these names from us.
_PUBLIC_MODELS = {
    "clamp": {"MLP", "Transformer", "make_task", "load_weights"},
    "ngpt": {"NGPT", "load_weights"},
}


@dataclass(frozen=True, eq=False)
class Code:
    """The source that makes a run."""

    script: str  # the script's file name
    folder: Path  # the script's folder
    files: dict[str, bytes]  # each source, by a name such as `helper.py` or `normlab/adam.py`
    paths: dict[str, Path]  # each file's place, by the same names
    cells: frozenset[str] = frozenset()  # the names of the notebook's cells that it comes from
    has_source: bool = True  # False at Python's own prompt, which keeps only bytecode
    # The `pip install --target` folders that it imports from. Release 0.3 took those for code.
    targets: frozenset[str] = frozenset()

    def includes_any_of(self, callers: frozenset[str]) -> bool:
        """Whether any of these files or cells, which were on the call stack, is of this code."""
        return _includes_any_of(callers, self.paths) or bool(callers & self.cells)

    def is_of_a_library(self, name: str) -> bool:
        """Whether a name such as `tool/core.py` lies in a package of one of its `targets`."""
        if name in self.files:
            return False
        return any(Path(name).parts[0] in libraries.packages_in(one) for one in self.targets)

    def as_loaded(self) -> "Code":
        """This code with each module as it was executed. A late import may have met an edit."""
        now = {}
        for name, path in self.paths.items():
            now[name] = sources.loaded.get(path) or self.files[name]
        is_same = now.items() <= self.files.items()
        return self if is_same else replace(self, files=self.files | now)

    @functools.cached_property
    def own_files(self) -> dict[str, bytes]:
        """The user's files, and any of ours that they have edited."""
        return {name: text for name, text in self.files.items() if not is_shipped(name, text)}

    @functools.cached_property
    def version(self) -> str:
        return version_of(self.own_files)


def version_of(own_files: dict[str, bytes]) -> str:
    """A short hash of these files' names and meanings, which ignores comments and formatting."""
    if not own_files:
        return UNEDITED
    hashes = [(Path(name).name, syntax.meaning_hash(text)) for name, text in own_files.items()]
    return "v" + hashlib.sha256(ascii(sorted(hashes)).encode()).hexdigest()[:10]


def is_shipped(name: str, source: bytes) -> bool:
    """Whether this is one of our training files, as `make ship` last recorded it."""
    if not (hashes := _SHIPPED_HASHES.get(name)):
        return False
    is_as_shipped = hashes["bytes"] == hashlib.sha256(source).hexdigest()  # which is much quicker
    return is_as_shipped or hashes["meaning"] == syntax.meaning_hash(source)


def training_files(experiment: str) -> dict[str, Path]:
    """Our files on which the numbers of this experiment's runs depend, by name."""
    paths: list[Path] = []
    for pattern in _TRAINING_FILES.get(experiment, []):
        paths += ROOT.glob(pattern)
    paths = [path for path in paths if path.name != "outcomes.py"]  # which only reads logs
    return {path.relative_to(ROOT).as_posix(): path for path in sorted(paths)}


def on_disk(trainer: Path, experiment: str) -> Code:
    """The code that a new process of one of our trainers would load."""
    found = _Files(Path.read_bytes)
    found.paths |= {trainer.name: trainer} | training_files(experiment)
    files = found.read_all()
    return Code(trainer.name, trainer.parent, files, found.paths, targets=found.targets)


def of_this_process(script: Path, kind: type[Settings], functions: Iterable[Any] = ()) -> Code:
    """The code that this process has loaded, to train with these settings and functions."""
    libraries.look_again()
    folder = script.resolve().parent
    found = _Files(_as_loaded)
    if script.is_file():
        found.paths[script.name] = script

    callables = list(_unwrapped(functions))
    without_a_file = []
    for function in filter(inspect.isfunction, callables):
        if os.path.isfile(function.__code__.co_filename):
            found.add_file_of_function(function.__code__.co_filename)
        else:
            without_a_file.append(function.__code__)

    typed = _Typed({}, frozenset(), has_source=True)
    if without_a_file or not script.is_file():
        typed = _typed_code([*callables, kind], without_a_file)
        found.add_imports_of(typed.files.get(CELLS, b""), folder, package="")

    _add_our_training_files(found, kind, users_files=found.read_all() | typed.files)
    files = found.read_all() | typed.files
    if sources.statements:  # a notebook
        files |= _edited_since_loading(found.paths, files)
    return Code(
        script.name, folder, files, found.paths, typed.cells, typed.has_source, found.targets
    )


class _Typed(NamedTuple):
    """Code that was typed into a notebook or at a prompt, and so has no file."""

    files: dict[str, bytes]  # one made-up file, or none
    cells: frozenset[str]
    has_source: bool


def _typed_code(values: list[Any], without_a_file: list[CodeType]) -> _Typed:
    statements = notebooks.statements_for(values, Settings)
    texts = [ast.unparse(statement) for _, statement in statements]
    # IPython keeps the source of what is typed. At Python's own prompt, bytecode must stand for it.
    has_source = not without_a_file or bool(sources.statements)
    if not has_source:
        texts += [f"bytecode = {marshal.dumps(one, 2)!r}" for one in without_a_file]
    files = {CELLS: "\n\n".join(texts).encode()} if texts else {}
    return _Typed(files, frozenset(cell for cell, _ in statements), has_source)


def _add_our_training_files(
    found: "_Files", kind: type[Settings], users_files: dict[str, bytes]
) -> None:
    if kind.experiment in _TRAINING_FILES:  # our trainer, or a user's variation of it
        found.paths.setdefault(kind.script, ROOT / kind.script)
        found.paths |= training_files(kind.experiment)
    else:
        for experiment in _experiments_named_in(users_files.values()):
            found.paths |= training_files(experiment)


class _Files:
    """Some source files by name, and the user's modules that they import."""

    def __init__(self, read: Callable[[Path], bytes]) -> None:
        self._read = read
        self.paths: dict[str, Path] = {}
        self.targets: frozenset[str] = frozenset()

    def read_all(self) -> dict[str, bytes]:
        """Follow every import, and return the source of each file."""
        texts: dict[str, bytes] = {}
        while unread := [name for name in self.paths if name not in texts]:
            for name in unread:
                path = self.paths[name]
                texts[name] = self._read(path)
                if not is_shipped(name, texts[name]):
                    self.add_imports_of(texts[name], path.parent, package=str(Path(name).parent))
        return texts

    def add_imports_of(self, source: bytes, folder: Path, package: str) -> None:
        for name, path in imports.imported_files(source, folder, package):
            is_new = self._add(name, path)
            if is_new and path in sources.loaded and path not in sources.imported():
                del sources.loaded[path]  # it has left `sys.modules`, and will be loaded afresh

    def add_file_of_function(self, file: str) -> None:
        """Add the file, unless the code itself has opened it, as `runpy.run_path` does.

        Such a file is one of the run's inputs instead.
        """
        path = os.path.abspath(file)
        for callers, activity in list(opens.outside_runs.items()):
            was_opened = path in activity.modules or path in activity.reads
            if was_opened and _includes_any_of(callers, self.paths):
                return
        self._add(os.path.basename(file), Path(file).resolve())

    def _add(self, name: str, path: Path) -> bool:
        """Add the file if it is the user's and is not here yet, and say whether it was added."""
        is_ours = path.is_relative_to(ROOT / "normlab")
        if is_ours or path in self.paths.values() or libraries.is_in_environment(path):
            return False
        if folder := libraries.target_of(path):
            self.targets |= {folder}
            return False
        while name in self.paths:
            name = f"other/{name}"
        self.paths[name] = path
        return True


def _experiments_named_in(texts: Iterable[bytes]) -> list[str]:
    """The experiments whose models a user's own loop may take from us."""
    names: set[str] = set()
    for text in texts:
        names.update(name for _package, name in syntax.names_in(text))
    return [one for one, models in _PUBLIC_MODELS.items() if "*" in names or models & names]


def _edited_since_loading(paths: dict[str, Path], files: dict[str, bytes]) -> dict[str, bytes]:
    """Today's source of each module that has been edited since the notebook imported it.

    %autoreload may or may not have taken up the edit, so both sources count toward the version.
    """
    edited = {}
    for name, path in paths.items():
        source = path.read_bytes()
        if syntax.meaning_hash(source) != syntax.meaning_hash(files[name]):
            edited[f"since_it_was_loaded/{name}"] = source
    return edited


def _includes_any_of(callers: frozenset[str], paths: dict[str, Path]) -> bool:
    return any(Path(file).resolve() in paths.values() for file in callers)


def _unwrapped(values: Iterable[Any]) -> Iterator[Any]:
    """Each callable, and then those inside it: of a partial, a decorator or a bound method."""
    for value in filter(callable, values):
        yield value
        if isinstance(value, functools.partial):
            yield from _unwrapped([value.func, *value.args, *value.keywords.values()])
        yield from _unwrapped(getattr(value, name, None) for name in ("__wrapped__", "__func__"))


def _as_loaded(path: Path) -> bytes:
    if (source := sources.as_loaded(path)) is None:
        raise UserError(f"{path} was edited before normlab was imported; start again")
    return source
