"""Write the demo's photos, from scikit-image's wheel: samples.py OUTPUT_DIRECTORY

According to the docstrings in `skimage.data`, each is CC0, is in the public domain or has no known
copyright restrictions. A crop and a mirrored copy of each provide close matches for a search.
"""

import sys
from pathlib import Path

from PIL import Image, ImageOps
from skimage import data

PHOTO_NAMES_BY_LABEL = {
    "animals": ["chelsea"],
    "microscopy": ["cell", "immunohistochemistry"],
    "objects": ["clock", "coffee", "coins"],
    "people": ["astronaut", "camera"],
    "space": ["hubble_deep_field", "rocket"],
    "textures": ["brick", "grass", "gravel"],
}


def main(output_directory: Path) -> None:
    for label, names in PHOTO_NAMES_BY_LABEL.items():
        (output_directory / label).mkdir(parents=True, exist_ok=True)
        for name in names:
            photo = Image.fromarray(getattr(data, name)()).convert("RGB")
            cropped = ImageOps.crop(photo, min(photo.size) // 10)
            variants = {"": photo, "-cropped": cropped, "-mirrored": ImageOps.mirror(photo)}
            for suffix, variant in variants.items():
                path = output_directory / label / f"{name}{suffix}.jpg"
                if not path.exists():
                    variant.save(path, quality=90)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
