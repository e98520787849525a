"""The store of finished trials, from which an interrupted experiment resumes."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

FILE_NAME = "trials.sqlite"
LOCK_TIMEOUT_SECONDS = 60
CREATE_TABLE = (
    "CREATE TABLE IF NOT EXISTS "
    "trials(experiment, settings, result, PRIMARY KEY (experiment, settings))"
)


class Journal:
    """One experiment's finished trials, in an SQLite file that all experiments share.

    It keeps no connection open, so it can be sent to other processes, and they can write at once.

    Args:
        folder: Where the file is. It is made if need be.
        experiment: The experiment's name.
    """

    def __init__(self, folder: Path, experiment: str) -> None:
        self.folder = folder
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

    def _execute(self, statement: str, *values: str) -> list[Any]:
        self.folder.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self.folder / FILE_NAME, timeout=LOCK_TIMEOUT_SECONDS)
        # A connection's own context commits the transaction, but does not close the connection.
        with closing(connection), connection:
            connection.execute(CREATE_TABLE)
            return connection.execute(statement, values).fetchall()
