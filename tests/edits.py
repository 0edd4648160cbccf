"""Textured synthetic photos, and edits of them whose geometry is known."""

import io

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIZE = (320, 240)
INSET_BOX = (250, 130, 570, 370)  # of the photo in `paste_into_page`


def generate_textured_photo(seed, size=SIZE):
    """Return overlapping ellipses of many sizes, which have about the statistics of a photo."""
    rng = np.random.default_rng(seed)
    pixels = np.full((2 * size[1], 2 * size[0], 3), 128, np.uint8)
    for radius in np.minimum(8 / rng.random(900) ** 0.5, 80):
        centre, axes = rng.random(2) * size * 2, 2 * radius * rng.uniform(0.5, 1.5, 2)
        colour = (rng.uniform(30, 220) + rng.normal(0, 20, 3)).tolist()
        cv2.ellipse(pixels, (centre.tolist(), axes.tolist(), rng.uniform(0, 180)), colour, -1)
    return Image.fromarray(pixels).reduce(2)


def write_textured_photos(directory, count, first_seed=0):
    """Write `count` JPEGs under two labels, such as `b/001.jpg`, and return their paths."""
    seeds = range(first_seed, first_seed + count)
    return [
        save_image(generate_textured_photo(seed), directory / "ab"[seed % 2] / f"{seed:03}.jpg")
        for seed in seeds
    ]


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=85)
    return path


def encode_jpeg(image, quality=75):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


def add_logo(image):
    image = image.copy()
    draw = ImageDraw.Draw(image)
    draw.rectangle((150, 195, 320, 240), "navy")
    draw.text((155, 200), "©Stockpix 24", "white", ImageFont.load_default(26))
    return image


def add_captions(image):
    image = image.copy()
    style = {"font": ImageFont.load_default(30), "stroke_width": 2, "stroke_fill": "black"}
    for y, text in ((4, "WHEN THE BUILD"), (200, "FINALLY PASSES")):
        ImageDraw.Draw(image).text((35, y), text, "white", **style)
    return image


def add_watermark(image):
    layer, font = Image.new("RGBA", image.size), ImageFont.load_default(26)
    for row in range(5):
        text = "preview  sample  draft  proof"[3 * row :]
        ImageDraw.Draw(layer).text((5, 48 * row), text, (255, 255, 255, 190), font)
    return Image.alpha_composite(image.convert("RGBA"), layer).convert("RGB")


def paste_into_page(image):
    """Return a screenshot of a page of text, with `image` at `INSET_BOX`."""
    page, rng = Image.new("RGB", (800, 560), "#fafafa"), np.random.default_rng(0)
    draw, words = ImageDraw.Draw(page), ["index", "query", "photo", "of", "cluster", "Spark", "a"]
    draw.rectangle((0, 0, 800, 50), "#24527a")
    for y in range(60, 540, 32):
        draw.text((12, y), " ".join(rng.choice(words, 16)), "black", ImageFont.load_default(18))
    draw.rectangle(np.add(INSET_BOX, (-12, -12, 12, 12)).tolist(), "#fafafa")
    page.paste(image, INSET_BOX)
    return page


OVERLAYS = [add_logo, add_captions, add_watermark, paste_into_page]
