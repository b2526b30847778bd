"""A mistake that we can name is a message and an exit status. Any other keeps its traceback."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import clamp_gen
from normlab import ClampSettings, command, parse_flags


@dataclass(frozen=True, kw_only=True)
class Tied(ClampSettings):
    tied: bool = True


@pytest.mark.parametrize(
    ("flags", "blamed"),
    [("--no_tied --lr x", "--lr"), ("--nrom 3", "--norm"), ("--no_tied --op pow", "--op")],
)
def test_a_bad_command_line_blames_the_right_flag(flags, blamed, capsys):
    @command
    def main(argv):
        return clamp_gen.train(parse_flags(Tied, argv))

    assert main(flags.split()) == 2
    error = capsys.readouterr().err
    assert blamed in error and "no_tied" not in error and not list(Path().iterdir())


def test_an_os_error_in_a_users_function_keeps_its_traceback():
    @command
    def main(argv):
        return clamp_gen.train(ClampSettings(p=7), measure=lambda _: Path("absent").read_text())

    with pytest.raises(FileNotFoundError, match="absent"):
        main([])
