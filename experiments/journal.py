"""The store of finished trials, from which an interrupted experiment resumes."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from tel_triton.bench.cli.errors import CommandError

FILE_NAME = "trials.sqlite"
LOCK_TIMEOUT_SECONDS = 60
CREATE_TABLE = (
    "CREATE TABLE IF NOT EXISTS "
    "trials(experiment, settings, result, PRIMARY KEY (experiment, settings))"
)
# SQLite's codes for a file that is not a sound journal. The first is for one with other columns.
DAMAGE_CODES = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Journal:
    """One experiment's finished trials, in an SQLite file that all experiments share.

    It keeps no connection open, so it can be sent to other processes, and they can write at once.

    Args:
        folder: Where the file is. It is made if need be.
        experiment: The experiment's name.

    Raises:
        CommandError: From any method, if the file is damaged or cannot be written.
    """

    def __init__(self, folder: Path, experiment: str) -> None:
        self.path = folder / FILE_NAME
        self.experiment = experiment

    def find(self, key: str) -> str | None:
        """The result that is stored under `key`, or None."""
        query = "SELECT result FROM trials WHERE experiment = ? AND settings = ?"
        matches = self._execute(query, self.experiment, key)
        if not matches:
            return None
        (result,) = matches[0]
        return result

    def store(self, key: str, result: str) -> None:
        """Store `result` under `key`, in place of any earlier one."""
        statement = "INSERT OR REPLACE INTO trials VALUES (?, ?, ?)"
        self._execute(statement, self.experiment, key, result)

    def clear(self) -> None:
        """Delete this experiment's trials, and keep those of the others."""
        self._execute("DELETE FROM trials WHERE experiment = ?", self.experiment)

    def check_file(self) -> None:
        """Check the whole file, since damage to one page may otherwise show only hours later."""
        (verdict,) = self._execute("PRAGMA integrity_check(1)")[0]
        if verdict != "ok":
            raise self._damaged(verdict)

    def check_trials(self) -> None:
        """Check that each of this experiment's results is still a row."""
        query = "SELECT CAST(result AS BLOB) FROM trials WHERE experiment = ?"
        for (result,) in self._execute(query, self.experiment):
            if not _is_row(result):
                raise CommandError(
                    f"{self.path} has a damaged trial of {self.experiment}; "
                    "add --fresh to run that experiment's trials again"
                )

    def _execute(self, statement: str, *values: str) -> list[Any]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            connection = sqlite3.connect(self.path, timeout=LOCK_TIMEOUT_SECONDS)
            # A connection's own context commits the transaction, but does not close the connection.
            with closing(connection), connection:
                connection.execute(CREATE_TABLE)
                return connection.execute(statement, values).fetchall()
        except UnicodeDecodeError as error:
            # SQLite's message quotes the damaged part of the file.
            raise self._damaged("its table's definition is not text") from error
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) in DAMAGE_CODES:
                raise self._damaged(str(error)) from error
            raise CommandError(f"cannot use {self.path}: {error}") from error

    def _damaged(self, cause: str) -> CommandError:
        # Not even --fresh deletes the file, which holds other experiments' trials too.
        return CommandError(
            f"{self.path} is damaged ({cause}); move or delete it, and its trials will run again"
        )


def _is_row(result: bytes | None) -> bool:
    try:
        return isinstance(json.loads(result or b""), dict)
    except ValueError:
        return False
