"""Texts: the user's own, or Pride and Prejudice, obtained once and cached. Free of torch."""

import contextlib
import functools
import hashlib
import subprocess
import tempfile
import textwrap
import unicodedata
import zlib
from pathlib import Path

from normlab.cli import UserError, require
from normlab.disk import lock, write_atomically
from normlab.ngpt.gutenberg import has_boilerplate, without_boilerplate

# Of the text that is trained on, by whether Project Gutenberg's boilerplate is kept.
NOVEL_SHA256 = {
    False: "dfc684d4f857fa938268f9ab9c5567b64bd0691251eca959644adeabe6287a4d",
    True: "d6e1f938c7a7c8fe55f987ed45da473fb98d77fd1ee72accda2ad6902e8e1123",
}

_URL = (
    "https://raw.githubusercontent.com/GITenberg/Pride-and-Prejudice_1342/"
    "81db45c9c48c592f0b77f01fc59e677ad0a5634e/1342.txt"
)
_URL_SHA256 = "441e778a4297bfc944dc254810e8ded3134cfb0e36d73eef6bb312b4ffd74d6a"
_DEBIAN_PACKAGE = "r-cran-janeaustenr"
_MOST_BYTES = 200_000_000


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def training_length(characters: int) -> int:
    """The first 80% trains, and the rest is held out."""
    return characters * 4 // 5


def read_corpus(path: Path, encoding: str, keep_boilerplate: bool) -> str:
    """A file, or a folder's *.txt, with LF line ends, composed accents and one final newline."""
    files = [path]
    if path.is_dir():
        visible = (file for file in sorted(path.iterdir()) if not file.name.startswith("."))
        files = [file for file in visible if file.suffix.lower() == ".txt" and not file.is_dir()]
        require(files, f"the folder {path} has no *.txt files")
    for file in files:
        require(file.is_file(), f"there is no text file {file}")
    stats = [file.stat() for file in files]
    size = sum(about.st_size for about in stats)
    require(size <= _MOST_BYTES, f"{path} is past the limit of {_MOST_BYTES:,} bytes")
    version = tuple((about.st_ino, about.st_mtime_ns, about.st_size) for about in stats)
    return _read(path, tuple(files), encoding, keep_boilerplate, version)


@functools.lru_cache(maxsize=4)  # a queue names the same text on every line
def _read(
    path: Path, files: tuple[Path, ...], encoding: str, keep_boilerplate: bool, _version: object
) -> str:
    texts = [_decode(file, encoding) for file in files]
    require(any(texts), f"{path} is empty")
    if keep_boilerplate:
        found = any(map(has_boilerplate, texts))
        require(found, f"--keep_boilerplate: {path} has no Gutenberg boilerplate")
    else:
        texts = list(map(without_boilerplate, texts, files))
    return "\n\n".join(filter(None, texts)) + "\n"


def _decode(path: Path, encoding: str) -> str:
    advice = "save it as UTF-8, or name its --encoding"
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError:
        raise UserError(f"{path} is not {encoding} text; {advice}") from None
    except LookupError:
        raise UserError(f"--encoding {encoding} is not a known text encoding") from None
    require("\0" not in text, f"{path} is binary, or not {encoding} text; {advice}")
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff")).strip()


def novel(keep_boilerplate: bool) -> str:
    """From the cache, else from Project Gutenberg's mirror, else from Debian."""
    import pooch  # slow to import, and rarely needed

    cache = pooch.os_cache("normlab")
    cache.mkdir(parents=True, exist_ok=True)
    whole, story = cache / "1342.txt", cache / "pride_and_prejudice.txt"

    def download() -> Path:
        downloader = pooch.HTTPDownloader(timeout=10)
        return Path(pooch.retrieve(_URL, _URL_SHA256, whole.name, cache, downloader=downloader))

    def unpack() -> Path:
        require(not keep_boilerplate, "it has no boilerplate to keep")
        write_atomically(story, from_debian().encode())
        return story

    def checked(path: Path) -> str:
        text = read_corpus(path, "utf-8-sig", keep_boilerplate)
        require(sha256(text) == NOVEL_SHA256[keep_boilerplate], f"{path} is not the expected text")
        return text

    failures = []
    with lock(cache / "corpus.lock", "set XDG_CACHE_HOME to a folder"):
        for cached in (whole, story):
            with contextlib.suppress(UserError):
                return checked(cached)
        for source, fetch in ((_URL, download), (f"Debian's {_DEBIAN_PACKAGE}", unpack)):
            try:
                return checked(fetch())
            except (UserError, OSError, ValueError, subprocess.SubprocessError) as error:
                failures.append(f"{source} ({textwrap.shorten(str(error), 120)})")
    raise UserError(
        f"could not get Pride and Prejudice from {' or '.join(failures)}.\n"
        "Get Project Gutenberg's 1342.txt, and set NORMLAB_CORPUS to it or pass it as --text"
    )


def from_debian() -> str:
    """The novel from an R package, for machines that reach only package mirrors. Needs no root."""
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

    while rest:  # a record per novel: four bytes of length, then a zlib stream
        stream = zlib.decompressobj()
        parsed = rdata.parser.parse_data(stream.decompress(rest[4:]), extension=".rds")
        text = "\n".join(rdata.conversion.convert(parsed)).strip() + "\n"
        if sha256(text) == NOVEL_SHA256[False]:
            return text
        rest = stream.unused_data
    raise UserError("it does not hold the expected text")
