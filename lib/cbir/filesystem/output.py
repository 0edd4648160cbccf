"""A job's output directory. Previous results remain until the new ones are complete."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from cbir.errors import CbirError, ConflictError
from cbir.filesystem import Directory
from cbir.filesystem.lease import acquire_lease
from cbir.filesystem.parquet import encode_parquet
from cbir.filesystem.urls import is_url

# Spark, Hive and pyarrow all ignore names that start with an underscore.
_STAGING_DIRECTORY = "_staging"
SKIPPED_FILE_NAME = "_cbir_skipped.jsonl"
SUCCESS_FILE_NAME = "_SUCCESS"
_RUN_FILE_PATTERN = r"[a-z]+-[0-9a-f]{12}-[0-9a-f]{12}"  # of any job
_FILE_MANAGER_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")


def reject_foreign_files(
    directory: Directory, argument_name: str, is_own_file: Callable[[str], bool]
) -> None:
    """Raise if `directory` has a file that fails `is_own_file`. Errors name `argument_name`."""
    try:
        for entry in directory.list():
            if not is_own_file(entry.name) and not entry.name.endswith(_FILE_MANAGER_FILES):
                raise CbirError(
                    f"{argument_name} {directory.location} holds other files, such as "
                    f"{entry.name}; give a new or empty directory"
                )
    except NotADirectoryError:
        raise CbirError(
            f"{argument_name} {directory.location} is a file; give a directory"
        ) from None


@contextmanager
def remove_new_directory_if_empty(directory: Directory) -> Iterator[None]:
    """Remove a local `directory` and its parents if the block creates them and they are empty."""
    path = Path(directory.locate(""))
    ancestors = () if is_url(directory.location) else (path, *path.parents)
    missing_paths = [ancestor for ancestor in ancestors if not ancestor.exists()]
    try:
        yield
    finally:
        with suppress(OSError):
            for missing_path in missing_paths:
                missing_path.rmdir()


@dataclass(frozen=True)
class JobOutput:
    """The results of one run of `job_name`. Tasks stage files, and the driver publishes them."""

    directory: Directory
    job_name: str
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))

    def _is_own_file(self, name: str) -> bool:
        stem_pattern = rf"{self.job_name}-[0-9a-f]{{12}}-[0-9a-f]{{12}}"
        run_file_pattern = rf"{stem_pattern}\.(?:parquet|staged|lease)"
        name_pattern = rf"(?:{run_file_pattern}|{SKIPPED_FILE_NAME}|{SUCCESS_FILE_NAME})"
        pattern = rf"(?:{_STAGING_DIRECTORY}/)?(?:{name_pattern}|\.{name_pattern}\.\w+\.tmp)"
        return bool(re.fullmatch(pattern, name))

    def check_directory(self) -> None:
        reject_foreign_files(self.directory, "OUT", self._is_own_file)

    def stage_table(self, table: pa.Table) -> str:
        """Write `table` to the staging directory, and return its file's stem for `publish`."""
        stem = self._generate_stem()
        self.directory.write(_get_staged_name(stem), encode_parquet(table))
        return stem

    def _generate_stem(self) -> str:
        return f"{self.job_name}-{self.run_id}-{secrets.token_hex(6)}"

    @contextmanager
    def clean_up_staged_files(self) -> Iterator[None]:
        """Delete this run's unpublished staged files when the block exits, also on an error."""
        with remove_new_directory_if_empty(self.directory):
            try:
                yield
            finally:
                with suppress(OSError):  # the next run to publish deletes any remaining files
                    names = [entry.name for entry in self.directory.list(_STAGING_DIRECTORY)]
                    self.directory.delete(name for name in names if self.run_id in name)
                    self.directory.prune()

    def publish_results(self, staged_stems: Sequence[str], skipped: pa.Table | None = None) -> None:
        """Replace the previous results with the files `staged_stems` and the rows of `skipped`.

        `_SUCCESS` is absent during the replacement. Every published file is moved out of the
        staging directory, and the lease becomes `_SUCCESS` last. So a run whose staged files
        another run has deleted can publish nothing more.
        """
        moves = {_get_staged_name(stem): f"{stem}.parquet" for stem in staged_stems}
        lease_name = f"{_STAGING_DIRECTORY}/{self._generate_stem()}.lease"
        try:
            acquire_lease(self.directory, lease_name)
            self._check_staged_files(moves)
            if skipped:
                lines = (json.dumps(row) + "\n" for row in skipped.to_pylist())
                name = _get_staged_name(self._generate_stem())
                self.directory.write(name, "".join(lines).encode())
                moves[name] = SKIPPED_FILE_NAME
            self._delete_other_runs(lease_name)
            for name, new_name in (moves | {lease_name: SUCCESS_FILE_NAME}).items():
                self.directory.move(name, new_name)
        except FileNotFoundError as error:
            raise ConflictError(
                f"another run replaced this run's results in {self.directory.location}; give each "
                "concurrent run its own OUT"
            ) from error

    def _check_staged_files(self, staged_names: Iterable[str]) -> None:
        """Raise unless `staged_names` exist, and no job of another kind has published here."""
        names = {entry.name for entry in self.directory.list()}
        if not names.issuperset(staged_names):
            raise CbirError(
                f"the driver cannot see what the executors wrote to {self.directory.location}; "
                "OUT must be storage that they share, and that no other run is writing"
            )
        for name in names:
            if re.fullmatch(rf"{_RUN_FILE_PATTERN}\.parquet", name) and not self._is_own_file(name):
                raise ConflictError(
                    f"another job published {name} to {self.directory.location}; give each job its "
                    "own OUT"
                )

    def _delete_other_runs(self, lease_name: str) -> None:
        """Delete other runs' staged files, and only then list and delete their published files."""
        names = [
            entry.name
            for entry in self.directory.list(_STAGING_DIRECTORY)
            if self.run_id not in entry.name
        ]
        self.directory.stat(lease_name)  # if it was revoked, `names` are the new holder's
        self.directory.delete(name for name in names if re.search(_RUN_FILE_PATTERN, name))
        names = [entry.name for entry in self.directory.list() if "/" not in entry.name]
        self.directory.stat(lease_name)
        shared_names = [
            SUCCESS_FILE_NAME,
            SKIPPED_FILE_NAME,
        ]  # all other names are unique to one run
        self.directory.delete(shared_names)
        self.directory.delete(filter(self._is_own_file, set(names).difference(shared_names)))


def _get_staged_name(stem: str) -> str:
    return f"{_STAGING_DIRECTORY}/{stem}.staged"
