"""The texts that the studies use: known by their hashes, obtained once and cached."""

import contextlib
import subprocess
import tempfile
import textwrap
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import platformdirs

from normlab.ngpt.text.corpus import read_corpus, sha256
from normlab.support.cli import UserError, require
from normlab.support.disk import lock, make_folder, write_atomically

Name = Literal["austen", "shakespeare"]


class Known(NamedTuple):
    """What tags and reports need of a text, so that they can do without it."""

    sha256: str
    vocabulary_size: int


NOVEL = {  # by whether Project Gutenberg's boilerplate is kept
    False: Known("dfc684d4f857fa938268f9ab9c5567b64bd0691251eca959644adeabe6287a4d", 75),
    True: Known("d6e1f938c7a7c8fe55f987ed45da473fb98d77fd1ee72accda2ad6902e8e1123", 84),
}
NAMED = {
    "austen": Known("3401f002ad97aee7ed29e11fd0c77f3d60ae927dc638d55c04684542c382bca8", 81),
    "shakespeare": Known("86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed", 65),
}
AUSTEN_VAL_FRAC = 0.0340255  # holds out exactly the last fifth of Pride and Prejudice
SHAKESPEARE_SOURCE = "data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn"

_URL = (
    "https://raw.githubusercontent.com/GITenberg/Pride-and-Prejudice_1342/"
    "81db45c9c48c592f0b77f01fc59e677ad0a5634e/1342.txt"
)
_URL_SHA256 = "441e778a4297bfc944dc254810e8ded3134cfb0e36d73eef6bb312b4ffd74d6a"
_DEBIAN_PACKAGE = "r-cran-janeaustenr"
_DEBIAN = f"Debian's {_DEBIAN_PACKAGE}"
_Source = tuple[str, str, Callable[[Path], None]]  # its name, its file in the cache, and its fetch


def novel(keep_boilerplate: bool) -> str:
    """The novel's text, from Project Gutenberg's mirror or else from Debian."""

    def download(path: Path) -> None:
        import pooch  # slow to import, and rarely needed

        downloader = pooch.HTTPDownloader(timeout=10)
        pooch.retrieve(_URL, _URL_SHA256, path.name, path.parent, downloader=downloader)

    def unpack(path: Path) -> None:
        require(not keep_boilerplate, "it has no boilerplate to keep")
        write_atomically(path, novels_from_debian()[-1].encode())

    sources = [(_URL, "1342.txt", download), (_DEBIAN, "pride_and_prejudice.txt", unpack)]
    advice = "Get Project Gutenberg's 1342.txt, and set NORMLAB_CORPUS to it or pass it as --text"
    return _cached("Pride and Prejudice", NOVEL[keep_boilerplate], sources, advice)


def named(name: Name) -> str:
    require(name == "austen", f"--dataset {name} needs --text with {SHAKESPEARE_SOURCE}")

    def unpack(path: Path) -> None:
        write_atomically(path, "\n".join(novels_from_debian()).encode())

    advice = "Run this once on Debian or Ubuntu, and copy austen.txt from its ~/.cache/normlab"
    return _cached("Austen's novels", NAMED[name], [(_DEBIAN, "austen.txt", unpack)], advice)


def _cached(title: str, known: Known, sources: Sequence[_Source], advice: str) -> str:
    cache = platformdirs.user_cache_path("normlab")
    make_folder(cache, "XDG_CACHE_HOME")

    def checked(path: Path) -> str:
        text = read_corpus(path, "utf-8-sig", keep_boilerplate=known == NOVEL[True])
        require(sha256(text) == known.sha256, f"{path} is not the expected text")
        return text

    failures = []
    with lock(cache / "corpus.lock", "set XDG_CACHE_HOME to a folder"):
        for _, name, _ in sources:
            with contextlib.suppress(UserError):
                return checked(cache / name)
        for place, name, fetch in sources:
            try:
                fetch(cache / name)
                return checked(cache / name)
            except (UserError, OSError, ValueError, subprocess.SubprocessError) as error:
                failures.append(f"{place} ({textwrap.shorten(str(error), 120)})")
    raise UserError(f"could not get {title} from {' or '.join(failures)} into {cache}.\n{advice}")


def novels_from_debian() -> list[str]:
    """All six, with Pride and Prejudice last. They are an R package's, but need no R, nor root."""
    import rdata

    with tempfile.TemporaryDirectory() as folder:

        def call(*command: str) -> None:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
            require(done.returncode == 0, f"{command[0]}: {done.stderr}")

        for needed in ("lists/partial", "cache/archives/partial"):
            Path(folder, needed).mkdir(parents=True)
        private = [f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}/cache"]
        call("apt-get", *private, "update")
        call("apt-get", *private, "download", _DEBIAN_PACKAGE)
        call("dpkg-deb", "-x", *map(str, Path(folder).glob("*.deb")), "package")
        rest = b"".join(path.read_bytes() for path in Path(folder).rglob("data/Rdata.rdb"))

    novels = []
    while rest:  # a record per novel: four bytes of length, then a zlib stream
        stream = zlib.decompressobj()
        parsed = rdata.parser.parse_data(stream.decompress(rest[4:]), extension=".rds")
        novels.append("\n".join(rdata.conversion.convert(parsed)).strip() + "\n")
        rest = stream.unused_data
    require(novels, "it holds no novels")
    return sorted(novels, key=lambda text: sha256(text) == NOVEL[False].sha256)
