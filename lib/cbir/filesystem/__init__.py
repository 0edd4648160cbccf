"""List, read and write files, on a local file system or in an object store."""

from cbir.filesystem.directory import Directory, FileInfo
from cbir.filesystem.locations import open_directory, open_parent_directory

__all__ = ["Directory", "FileInfo", "open_directory", "open_parent_directory"]
