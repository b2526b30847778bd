"""Which code makes a run: its script, the user's modules, and our files that define training."""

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
from typing import Any

from normlab.runs.settings import Settings
from normlab.support import notebooks, sources, syntax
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
    script: str  # its file name
    folder: Path  # the script's
    files: dict[str, bytes]  # by a name such as `helper.py` or `normlab/clamp/model.py`
    paths: dict[str, Path]
    cells: frozenset[str] = frozenset()  # of a notebook
    has_source: bool = True

    def is_among(self, callers: set[str]) -> bool:
        return _is_among(callers, self.paths) or bool(callers & self.cells)

    def as_loaded(self) -> "Code":
        """A module that is imported late may have been edited meanwhile."""
        paths = self.paths.items()
        now = {name: sources.loaded.get(path) or self.files[name] for name, path in paths}
        is_same = now.items() <= self.files.items()
        return self if is_same else replace(self, files=self.files | now)

    @functools.cached_property
    def own_files(self) -> dict[str, bytes]:
        """All but ours that are unedited, so that upgrading normlab is no edit."""
        return {name: text for name, text in self.files.items() if not is_shipped(name, text)}

    @functools.cached_property
    def version(self) -> str:
        hashes = [(Path(name).name, syntax.meaning_hash(x)) for name, x in self.own_files.items()]
        digest = hashlib.sha256(ascii(sorted(hashes)).encode()).hexdigest()
        return f"v{digest[:10]}" if hashes else UNEDITED


def is_shipped(name: str, source: bytes) -> bool:
    if not (hashes := _SHIPPED_HASHES.get(name)):
        return False
    is_as_shipped = hashes["bytes"] == hashlib.sha256(source).hexdigest()  # which is much quicker
    return is_as_shipped or hashes["meaning"] == syntax.meaning_hash(source)


def training_files(experiment: str) -> dict[str, Path]:
    paths = [path for pattern in _TRAINING_FILES.get(experiment, []) for path in ROOT.glob(pattern)]
    paths = [path for path in paths if path.name != "outcomes.py"]  # which only reads logs
    return {path.relative_to(ROOT).as_posix(): path for path in sorted(paths)}


def on_disk(trainer: Path, experiment: str) -> Code:
    """That which a new process of one of our trainers would load."""
    paths = {trainer.name: trainer} | training_files(experiment)
    return Code(trainer.name, trainer.parent, _with_imports(paths, Path.read_bytes), paths)


def loaded(script: Path, kind: type[Settings], functions: Iterable[Any] = ()) -> Code:
    """That of this process, which trains with these functions."""
    paths = {script.name: script} if script.is_file() else {}
    functions, folder = list(_unwrapped(functions)), script.resolve().parent
    plain = list(filter(inspect.isfunction, functions))
    in_cells = not paths or any(not os.path.isfile(one.__code__.co_filename) for one in plain)
    reached = notebooks.statements_for([*functions, kind], Settings) if in_cells else []
    cells = [ast.unparse(statement) for _, statement in reached]
    has_source = True
    for function in plain:
        file = function.__code__.co_filename
        callers = sources.reads.get(os.path.abspath(file), (0, set()))[1]
        if not os.path.isfile(file) and not sources.statements:
            has_source = False
            cells.append(f"bytecode = {marshal.dumps(function.__code__, 2)!r}")
        elif os.path.isfile(file) and not _is_among(callers, paths):  # else it is an input
            _add(paths, os.path.basename(file), Path(file).resolve())
    notebook = {CELLS: "\n\n".join(cells).encode()} if cells else {}
    _add_imports(paths, notebook.get(CELLS, b""), folder, "")

    texts = [*_with_imports(paths, _as_loaded).values(), *notebook.values()]
    if kind.experiment in _TRAINING_FILES:
        paths |= {kind.script: paths.get(kind.script, ROOT / kind.script)}
        paths |= training_files(kind.experiment)
    else:
        named = set().union(*map(syntax.names_in, texts))
        for experiment, models in _PUBLIC_MODELS.items():
            paths |= training_files(experiment) if {*models, "*"} & named else {}
    files = _with_imports(paths, _as_loaded) | notebook
    for name, path in paths.items() if sources.statements else []:
        # %autoreload may or may not have taken up an edit, so this is a version of its own.
        if syntax.meaning_hash(path.read_bytes()) != syntax.meaning_hash(files[name]):
            files[f"since_it_was_loaded/{name}"] = path.read_bytes()
    return Code(script.name, folder, files, paths, frozenset(dict(reached)), has_source)


def _is_among(callers: set[str], paths: dict[str, Path]) -> bool:
    own = [file for file in callers if not sources.is_installed(file)]
    return any(Path(file).resolve() in paths.values() for file in own)


def _unwrapped(values: Iterable[Any]) -> Iterator[Any]:
    for value in filter(callable, values):
        yield value
        if isinstance(value, functools.partial):
            yield from _unwrapped([value.func, *value.args, *value.keywords.values()])
        yield from _unwrapped(getattr(value, name, None) for name in ("__wrapped__", "__func__"))


def _as_loaded(path: Path) -> bytes:
    if (source := sources.as_loaded(path)) is None:
        raise UserError(f"{path} was edited before normlab was imported; start again")
    return source


def _with_imports(paths: dict[str, Path], read: Callable[[Path], bytes]) -> dict[str, bytes]:
    """Add the user's modules that these files import, and return the source of each."""
    texts: dict[str, bytes] = {}
    while unread := [(name, path) for name, path in paths.items() if name not in texts]:
        for name, path in unread:
            texts[name] = read(path)
            if not is_shipped(name, texts[name]):
                _add_imports(paths, texts[name], path.parent, str(Path(name).parent))
    return texts


def _add_imports(paths: dict[str, Path], source: bytes, folder: Path, package: str) -> None:
    for name, path in syntax.imported_files(source, folder, package):
        if _add(paths, name, path) and path in sources.loaded and path not in sources.imported():
            del sources.loaded[path]  # it will be loaded afresh


def _add(paths: dict[str, Path], name: str, path: Path) -> bool:
    is_ours = path.is_relative_to(ROOT / "normlab")
    if is_ours or path in paths.values() or sources.is_installed(path):
        return False
    while name in paths:
        name = f"other/{name}"
    paths[name] = path
    return True
