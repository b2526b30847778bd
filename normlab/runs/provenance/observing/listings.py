"""A listing, such as `/data/**/*.png`, stands for files that are too many to follow one by one."""

import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator

_ANY_FOLDER = "/**/"
_BOOKKEEPING = ("code", "old", "reports", "tuning")  # what normlab keeps in a log folder


def is_listing(path: str) -> bool:
    return _ANY_FOLDER in path


def top_of(path: str) -> str:
    """A listing's folder. The path of a file is returned as it is."""
    return path.partition(_ANY_FOLDER)[0]


def listings_with(path: str) -> Iterator[str]:
    """Each listing that includes this absolute path, which may itself be a listing."""
    folder, _, name = path.replace(_ANY_FOLDER, "/").rpartition("/")
    suffix = os.path.splitext(name)[1]
    while folder:
        if suffix:
            yield f"{folder}{_ANY_FOLDER}*{suffix}"
        yield f"{folder}{_ANY_FOLDER}*"
        folder, _, name = folder.rpartition("/")
        if name.startswith("."):  # a listing does not look into the hidden folders under it
            return


def find(path: str, known: Container[str]) -> str | None:
    """This path if it is known, or else a known listing that includes it."""
    if path in known:
        return path
    for listing in listings_with(path):
        if listing in known:
            return listing
    return None


def narrowest_for_many(paths: Iterable[str]) -> str | None:
    """The narrowest listing that includes a good share of these paths, and more than one."""
    counts = Counter(listing for path in paths for listing in listings_with(path))
    most = max(counts.values(), default=0)
    good_enough = [listing for listing, count in counts.items() if count > max(most / 3, 1)]
    return max(good_enough, key=len, default=None)


def files_in(listing: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each file's path from the listing's folder, and its status."""
    top, _, pattern = listing.partition(_ANY_FOLDER)
    suffix = pattern.removeprefix("*")
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = [name for name in subfolders if _is_listed(folder, name)]
        for name in names:
            path = os.path.join(folder, name)
            if name.endswith(suffix):
                try:
                    yield path[len(top) + 1 :], os.stat(path)
                except OSError:  # a broken link, or a file that has just gone
                    continue


def _is_listed(folder: str, subfolder: str) -> bool:
    is_bookkeeping = subfolder in _BOOKKEEPING and _is_log_folder(folder)
    is_hidden = subfolder.startswith(".")
    return not (is_hidden or is_bookkeeping or _is_log_folder(os.path.join(folder, subfolder)))


def _is_log_folder(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, "code/history.lock"))
