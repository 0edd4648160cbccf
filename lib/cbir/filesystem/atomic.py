"""Check that a store can commit. Some accept a conditional create and then overwrite the file."""

from cbir.errors import CbirError
from cbir.filesystem.directory import Directory


def create_non_atomic_error(directory: Directory, cause: str) -> CbirError:
    return CbirError(
        f"{directory.location} cannot commit atomically, as {cause}; keep the index on a file "
        "system with hard links, or in a store with conditional writes"
    )


def check_atomic(directory: Directory, name: str) -> None:
    """Raise `CbirError` if `directory` allows the scratch file `name` to be created twice."""
    try:
        directory.create(name, b"first")
        directory.create(name, b"second")
    except FileExistsError:
        return
    finally:
        directory.delete([name])
    raise create_non_atomic_error(directory, "it allows a file to be created twice")
