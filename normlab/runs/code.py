"""Which code makes a run: its script, the user's modules, and our files that define training."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normlab.support import notebooks, sources, syntax
from normlab.support.cli import UserError

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = Path(__file__).with_name("shipped.json")  # the hashes of each of our training files
UNEDITED = "unedited"  # the version of our own trainers, in every release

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


@dataclass(frozen=True)
class Code:
    script: str  # its file name
    files: dict[str, bytes]  # by a name such as `helper.py` or `normlab/clamp/model.py`
    has_source: bool = True

    @functools.cached_property
    def own_files(self) -> dict[str, bytes]:
        """All but ours that are unedited, so that upgrading normlab is no edit."""
        return {name: text for name, text in self.files.items() if not is_shipped(name, text)}

    @functools.cached_property
    def version(self) -> str:
        hashes = [(Path(name).name, syntax.meaning_hash(x)) for name, x in self.own_files.items()]
        digest = hashlib.sha256(ascii(sorted(hashes)).encode()).hexdigest()
        return f"v{digest[:10]}" if hashes else UNEDITED


@functools.cache
def _shipped() -> dict[str, dict[str, str]]:
    return json.loads(SHIPPED.read_bytes())


def is_shipped(name: str, source: bytes) -> bool:
    if not (hashes := _shipped().get(name)):
        return False
    is_as_shipped = hashes["bytes"] == hashlib.sha256(source).hexdigest()  # which is much quicker
    return is_as_shipped or hashes["meaning"] == syntax.meaning_hash(source)


def training_files(experiment: str) -> dict[str, Path]:
    paths = [path for pattern in _TRAINING_FILES.get(experiment, []) for path in ROOT.glob(pattern)]
    paths = [path for path in paths if path.name != "outcomes.py"]  # which only reads logs
    return {path.relative_to(ROOT).as_posix(): path for path in sorted(paths)}


def on_disk(trainer: Path, experiment: str) -> Code:
    """That which a new process of one of our trainers would load."""
    files = {trainer.name: trainer} | training_files(experiment)
    texts = _with_imports(files, Path.read_bytes)
    return Code(trainer.name, {name: texts[path] for name, path in files.items()})


def loaded(
    script: Path, experiment: str, functions: Iterable[Any]
) -> tuple[Code, dict[Path, bytes]]:
    """That of this process, which trains with these functions; and the same sources by path."""
    files = {script.name: script} if script.is_file() else {}
    paths, cells, has_source = notebooks.sources_of(functions)
    for path in paths:
        if not sources.is_installed(path) or path.name in _shipped():
            _add(files, path.name, path)
    notebook = {"notebook_cells.py": cells.encode()} if cells else {}
    for source in notebook.values():
        _add_imports(files, source, Path.cwd(), "")
    texts = _with_imports(files, _as_loaded)
    experiments = [experiment]
    if experiment not in _TRAINING_FILES:
        named = set().union(*map(syntax.names_in, [*texts.values(), *notebook.values()]))
        experiments = [name for name, models in _PUBLIC_MODELS.items() if {*models, "*"} & named]
    for name in experiments:
        files |= training_files(name)
    texts = _with_imports(files, _as_loaded)
    by_name = {name: texts[path] for name, path in files.items()}
    return Code(script.name, by_name | notebook, has_source), texts


def _as_loaded(path: Path) -> bytes:
    if (source := sources.as_loaded(path)) is None:
        raise UserError(f"{path} was edited while this process was starting; start it again")
    return source


def _with_imports(files: dict[str, Path], read: Callable[[Path], bytes]) -> dict[Path, bytes]:
    """Add the user's modules that these files import, and return the source of each."""
    texts: dict[Path, bytes] = {}
    while unread := [(name, path) for name, path in files.items() if path not in texts]:
        for name, path in unread:
            texts[path] = read(path)
            if not is_shipped(name, texts[path]):
                _add_imports(files, texts[path], path.parent, str(Path(name).parent))
    return texts


def _add_imports(files: dict[str, Path], source: bytes, folder: Path, package: str) -> None:
    for name, path in syntax.imported_files(source, folder, package):
        is_known = path in files.values() or path.is_relative_to(ROOT / "normlab")
        if not is_known and not sources.is_installed(path):
            sources.forget_unless_imported(path)
            _add(files, name, path)


def _add(files: dict[str, Path], name: str, path: Path) -> None:
    if path not in files.values() and not path.is_relative_to(ROOT / "normlab"):
        while name in files:
            name = f"other/{name}"
        files[name] = path
