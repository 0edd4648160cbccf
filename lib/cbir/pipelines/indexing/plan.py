"""Resolve the settings of a run, and reject invalid input, before an executor starts."""

from dataclasses import dataclass, replace

from cbir.config import IndexOptions
from cbir.errors import CbirError, DamagedIndexError, GuardError, UsageError
from cbir.features import DEFAULT_FEATURES, FeatureExtractor, resolve_extractor
from cbir.filesystem import Directory, open_directory
from cbir.filesystem.locations import Location
from cbir.filesystem.output import reject_foreign_files
from cbir.images.decode import DECODER_VERSION
from cbir.matching.keypoints.features import KEYPOINTS_VERSION
from cbir.pipelines.inputs import ImageSource, TableSource, VectorSource, open_path_table
from cbir.sources.exclusion import Exclusion
from cbir.store import layout, manifest
from cbir.store.history import read_history
from cbir.store.layout import Run
from cbir.store.manifest import DEFAULT_KEEP_DAYS, IndexSettings, Manifest
from cbir.store.read_errors import strip_remedy
from cbir.store.snapshot import Snapshot

_DEFAULT_SETTINGS = IndexSettings(None, [], None, None, None, DEFAULT_KEEP_DAYS)


@dataclass(frozen=True)
class IndexPlan:
    run: Run
    options: IndexOptions
    settings: IndexSettings
    previous_manifest: Manifest | None
    base: Snapshot | None  # the snapshot to update; None in a first build or a rebuild
    source: ImageSource | VectorSource
    extractor: FeatureExtractor | None  # None for a `VectorSource`
    metadata: TableSource | None
    warning: str | None

    def create_unstable_source_error(self) -> CbirError:
        """Return the error for row counts that disagree, as when a lost executor's tasks rerun."""
        return CbirError(
            f"{self.source.name} changed while it was being read, so nothing was committed; "
            "run this again"
        )


def create_plan(
    source: Location | ImageSource | VectorSource, index: Location, options: IndexOptions
) -> IndexPlan:
    directory = open_directory(index)
    numbers = manifest.list_snapshot_numbers(directory)
    if not numbers:
        reject_foreign_files(
            directory, "INDEX", lambda name: layout.parse_snapshot_number(name) is not None
        )
    previous, warning = _read_previous(directory, numbers, options) if numbers else (None, None)
    if previous:
        manifest.check_writable(directory, previous)
    base = Snapshot(directory, previous) if previous and not options.rebuild else None
    if base:
        base.check_files_present()
        base.check_keypoints_version()

    extractor = _choose_extractor(previous, base, options)
    settings = _merge_settings(
        previous.settings if previous else _DEFAULT_SETTINGS, options, extractor
    )
    if not isinstance(source, ImageSource | VectorSource):
        location = open_directory(source).location
        source = (
            _open_images(location, directory, previous, base, options, settings)
            if extractor
            else VectorSource.open(location)
        )
    if isinstance(source, ImageSource):
        source = replace(source, exclusion=Exclusion(settings.excluded_globs, source.root))
    _check_source(source, extractor, base)
    metadata = _open_metadata(settings.metadata, options) if settings.metadata else None
    run = Run(directory, numbers[-1] + 1 if numbers else 1)
    return IndexPlan(run, options, settings, previous, base, source, extractor, metadata, warning)


def check_empty_source(
    source_name: str, previous: Manifest | None, options: IndexOptions, example: str = ""
) -> None:
    """Raise unless a source with nothing to index may empty the index. It cannot create one."""
    if not previous or options.rebuild:
        if options.vectors:
            raise CbirError(f"{source_name} has no rows; give Parquet that holds some vectors")
        raise CbirError(
            f"{source_name} has no images that can be read{example}; give a directory of JPEG, "
            "PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF files"
        )
    if previous.image_count and not options.allow_removals:
        raise GuardError(
            f"{source_name} has nothing to index{example}, and the index holds "
            f"{previous.image_count:,} images; check that its disk is mounted, or confirm with "
            "--allow-removals"
        )


def _read_previous(
    directory: Directory, numbers: list[int], options: IndexOptions
) -> tuple[Manifest | None, str | None]:
    """Return the manifest that supplies the settings and the guards' counts, and any warning.

    That is the newest manifest. If it is damaged, a rebuild uses the newest one that is valid, or
    else requires `options` to state what the manifest would have supplied.
    """
    try:
        return manifest.read_manifest(directory, numbers[-1]), None
    except DamagedIndexError as error:
        names = (entry.name for entry in directory.list())
        if not options.rebuild or not any(map(layout.parse_snapshot_number, names)):
            raise
        cause = strip_remedy(error)
        if manifests := read_history(directory, numbers).manifests:
            fallback = manifests[max(manifests)]
            return fallback, (
                f"{cause}; using the settings of snapshot {fallback.snapshot_number} where no "
                f"option is given (features {fallback.settings.features or 'vectors'}, "
                f"keep_days {fallback.settings.keep_days:g})"
            )
        has_features = options.features or options.vectors
        if has_features and options.keep_days is not None and options.allow_removals:
            return None, f"{cause}; the rebuild uses only the given options"
        raise type(error)(
            f"{cause}, and no other snapshot records the settings; restore it, or give --rebuild "
            "with --features (or --vectors), --keep-days and --allow-removals, and with any "
            "--metadata, --clusters, --keypoints, --containers and --exclude"
        ) from None


def _choose_extractor(
    previous: Manifest | None, base: Snapshot | None, options: IndexOptions
) -> FeatureExtractor | None:
    """Return None for an index of the user's own vectors."""
    if options.vectors and options.features:
        raise UsageError("vectors are indexed as given, so they take no features; drop one option")
    stored = base.extractor if base and base.has_images else None
    if stored and options.features and stored.is_selected_by(options.features):
        return stored
    requested = resolve_extractor(options.features) if options.features else None
    if not base:
        name = previous.settings.features if previous else DEFAULT_FEATURES
        return requested or (None if options.vectors or not name else resolve_extractor(name))
    stored_name, requested_name = (each.name if each else "vectors" for each in (stored, requested))
    if (options.vectors or requested) and requested_name != stored_name:
        raise CbirError(
            f"{base.directory.location} holds {stored_name}, which cannot be mixed with "
            f"{requested_name}; use another INDEX, or replace everything with --rebuild"
        )
    return stored


def _merge_settings(
    stored: IndexSettings, options: IndexOptions, extractor: FeatureExtractor | None
) -> IndexSettings:
    metadata = stored.metadata if options.metadata is None else None
    if options.keypoints and not extractor:
        raise UsageError(
            "keypoints come from pixels, and this is an index of vectors; drop --keypoints"
        )
    if (options.containers or options.exclude) and not extractor:
        flag = "--containers" if options.containers else "--exclude"
        raise UsageError(f"{flag} selects image files, and this is an index of vectors; drop it")
    reads_containers = stored.reads_containers if options.containers is None else options.containers
    globs = stored.excluded_globs if options.exclude is None else tuple(options.exclude)
    has_keypoints = stored.keypoints_version if options.keypoints is None else options.keypoints
    return IndexSettings(
        features=extractor.name if extractor else None,
        descriptors=extractor.to_records() if extractor else [],
        decoder_version=DECODER_VERSION if extractor else None,
        cluster_count=int(options.clusters) if options.clusters else stored.cluster_count,
        metadata=open_directory(options.metadata).location if options.metadata else metadata,
        keep_days=stored.keep_days if options.keep_days is None else float(options.keep_days),
        keypoints_version=KEYPOINTS_VERSION if has_keypoints and extractor else None,
        reads_containers=bool(reads_containers and extractor),
        excluded_globs=globs if extractor else (),
    )


def _open_images(
    location: str,
    index_directory: Directory,
    previous: Manifest | None,
    base: Snapshot | None,
    options: IndexOptions,
    settings: IndexSettings,
) -> ImageSource:
    if location == index_directory.location:
        raise UsageError("SOURCE and INDEX are the same directory; give the index one of its own")
    known_containers = {(c.path, c.stamp) for c in base.containers.values()} if base else set()
    source = ImageSource.open(
        location, [index_directory.location], settings.reads_containers, known_containers
    )
    try:
        may_have_images = source.may_have_images()
    except CbirError as error:
        if not previous:
            raise
        raise CbirError(
            f"{error} (to empty the index on purpose, give an empty directory and --allow-removals)"
        ) from None
    if not may_have_images and not (options.dry_run and previous):
        check_empty_source(source.name, previous, options, source.format_container_hint())
    return source


def _check_source(
    source: ImageSource | VectorSource, extractor: FeatureExtractor | None, base: Snapshot | None
) -> None:
    remedy = "use another INDEX, or replace everything with --rebuild"
    if isinstance(source, ImageSource):
        if not extractor:
            raise CbirError(f"{source.name} has images, and the index holds vectors; {remedy}")
    elif base and source.dimension_count not in (0, base.manifest.dimension_count):
        raise CbirError(
            f"the vectors of {source.name} have length {source.dimension_count}, and the index's "
            f"have {base.manifest.dimension_count}; {remedy}"
        )


def _open_metadata(location: str, options: IndexOptions) -> TableSource:
    try:
        return open_path_table(location)
    except CbirError as error:
        if options.metadata:
            raise
        raise CbirError(
            f"{error} (an earlier run gave it as --metadata; give another, or '' for none)"
        ) from None
