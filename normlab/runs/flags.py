"""The public `parse_flags`, which is where a user's script first names its log folder."""

from normlab.runs.provenance import code, writers
from normlab.runs.script import users_script
from normlab.runs.settings import Settings
from normlab.support import cli
from normlab.support.cli import Argv, Flags


def parse_flags(kind: type[Flags], argv: Argv = None) -> Flags:
    """An instance of this dataclass, from these words or else from the command line."""
    flags = cli.parse_flags(kind, argv)
    script = users_script()
    if isinstance(flags, Settings) and script.is_file():
        # The script may fill a cache long before `execute`, which no run must take for an edit.
        writers.enter_study(flags.log_dir, code.of_this_process(script, type(flags)))
    return flags
