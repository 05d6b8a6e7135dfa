"""The command line without the cost of a new process."""

from unittest.mock import patch

from typer.testing import CliRunner

from tunewright.cli import app
from tunewright.cli.session import Session


def invoke(*words, typed=None):
    """What a command that succeeds prints. The session's lasting changes to the process are left out."""
    with patch.multiple(Session, __enter__=lambda self: self, set_up_libraries=lambda self, recipe: None):
        result = CliRunner().invoke(app, [*map(str, words)], input=typed)
    assert result.exit_code == 0, result.output
    return result.stdout
