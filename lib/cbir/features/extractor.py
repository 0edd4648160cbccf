"""The interface of hand-crafted and neural feature extractors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Floats, Pixels
from cbir.errors import MissingCapabilityError

if TYPE_CHECKING:
    from cbir.features.neural.text import TextEncoder

TEXT_FEATURES = "hf:google/siglip-base-patch16-224"
# In the settings of a descriptor that is a two-tower model's own embedding. An index stores it
# unchanged, as any projection fitted to images would discard much of what a text compares with.
JOINT_SETTING = "joint"


@dataclass(frozen=True)
class DescriptorSpec:
    """One descriptor's slice of the raw vector, and how the embedding transforms it."""

    name: str
    dimension_count: int
    settings: dict[str, Any] = field(default_factory=dict, hash=False)
    """Stored in the manifest, so the keys are part of the index format."""
    version: int = 1
    """Incremented whenever the output changes for the same pixels and `settings`."""
    is_non_negative: bool = True
    sqrt_count: int = 1
    """How many square roots the embedding applies: 1 for histograms, 2 (log-like) for energies."""
    weight: float = 1.0
    """The standard deviation in the embedding, relative to the other descriptors."""
    whitening_exponent: float = 0.25
    """A component is divided by its variance to this power: 0 is plain PCA, 0.5 full whitening."""

    def to_record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "settings": self.settings,
            "version": self.version,
            "size": self.dimension_count,
        }


class FeatureExtractor(Protocol):
    """Computes raw descriptors. Implementations are immutable, picklable and comparable."""

    @property
    def name(self) -> str:
        """The `--features` value that selects this extractor."""

    @property
    def descriptor_specs(self) -> tuple[DescriptorSpec, ...]: ...

    @property
    def decode_size(self) -> tuple[int, int]:
        """The minimum long and short sides, in pixels, to request from the decoder."""

    @property
    def batch_size(self) -> int:
        """The preferred number of images per call of `describe`."""

    def describe_images(self, images: Sequence[Pixels]) -> Floats:
        """Return `dimension_count` finite values per upright RGB image of any size."""

    def check_raw_queries(self) -> None:
        """Raise `CbirError` if `cbir.describe` computes different descriptors for `name`."""
        return

    def is_selected_by(self, features: str) -> bool:
        """Return True if `features` is known to select this extractor without resolving it."""
        return features == self.name

    def share_model(self) -> AbstractContextManager[FeatureExtractor]:
        """Yield an extractor for the workers of this machine, which share one model on a GPU."""
        return nullcontext(self)

    def get_text_encoder(self) -> TextEncoder:
        """Return the encoder of texts that compare with the descriptors, or raise `CbirError`."""
        raise MissingCapabilityError(
            f"the index was built with `--features {self.name}`, which cannot compare words with "
            f"images; build another with a SigLIP or CLIP model: `--features {TEXT_FEATURES}`"
        )

    @property
    def dimension_count(self) -> int:
        return sum(spec.dimension_count for spec in self.descriptor_specs)

    @property
    def non_negative_mask(self) -> NDArray[np.bool_]:
        """True for each raw dimension that is never negative."""
        return np.repeat(
            [spec.is_non_negative for spec in self.descriptor_specs],
            [spec.dimension_count for spec in self.descriptor_specs],
        )

    def to_records(self) -> list[dict[str, Any]]:
        """Return the manifest records that `restore_extractor` reads."""
        return [spec.to_record() for spec in self.descriptor_specs]
