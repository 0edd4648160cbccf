"""Seeded edits of a photo, and overlays that are drawn identically on different photos.

Every function takes an RGB image and a generator, returns a new RGB image, and depends on nothing
else. Importing this module requires only Pillow, NumPy and OpenCV.
"""

import io
from collections.abc import Callable
from functools import cache

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

type Edit = Callable[[Image.Image, Generator], Image.Image]
type Box = tuple[int, int, int, int]  # left, top, right, bottom
type Colour = tuple[int, int, int]

JPEG_QUALITY_RANGE = (55, 90)
_VOCABULARY = (
    "when you finally see the weekend coming and nobody told me about this amazing view from our "
    "trip last summer with friends family travel photo news today world local report city council "
    "announces new plan for public transport weather sport culture market prices rise again after "
    "quiet morning best moment ever just another Monday waiting for coffee read more share story"
)
_WORDS = _VOCABULARY.split()
_SYLLABLES = ("pix", "sto", "gra", "fo", "lum", "vis", "ta", "ker", "bo", "quin", "dex", "wa")


def encode_jpeg(image: Image.Image, rng: Generator) -> bytes:
    """Encode `image` at a random quality in `JPEG_QUALITY_RANGE`."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(rng.integers(*JPEG_QUALITY_RANGE, endpoint=True)))
    return file.getvalue()


def mirror_image(image: Image.Image, rng: Generator) -> Image.Image:
    return ImageOps.mirror(image)


def rotate_by_quarter_turns(image: Image.Image, rng: Generator) -> Image.Image:
    return image.rotate(90 * int(rng.integers(1, 4)), expand=True)


def rotate_by_small_angle(image: Image.Image, rng: Generator) -> Image.Image:
    """Rotate by 6° to 25° either way, and either clip the corners or expand the canvas."""
    degrees = rng.uniform(6, 25) * rng.choice([-1, 1])
    fill_colour = (255, 255, 255) if rng.random() < 0.5 else (0, 0, 0)
    return image.rotate(
        degrees, Image.Resampling.BICUBIC, expand=rng.random() < 0.5, fillcolor=fill_colour
    )


def convert_to_grey(image: Image.Image, rng: Generator) -> Image.Image:
    return image.convert("L").convert("RGB")


def crop_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Keep 55% to 65% of each side, at a random offset."""
    size = np.rint(image.size * rng.uniform(0.55, 0.65, 2)).astype(int)
    offset = rng.integers(0, image.size - size + 1)
    return image.crop((*offset.tolist(), *(offset + size).tolist()))


def add_border(image: Image.Image, rng: Generator) -> Image.Image:
    widths = np.rint(image.size * rng.uniform(0.06, 0.22, 2)).astype(int).tolist()
    colour = [(0, 0, 0), (255, 255, 255), _sample_colour(rng)][rng.integers(3)]
    return ImageOps.expand(image, tuple(widths), colour)


def add_caption(image: Image.Image, rng: Generator) -> Image.Image:
    """Draw a meme's outlined white capitals across the top and the bottom."""
    image = image.copy()
    draw = ImageDraw.Draw(image)
    for y, anchor in ((0.03, "mt"), (0.97, "mb")):
        text = _sample_text(rng, int(rng.integers(3, 5))).upper()
        font = _fit_font(text, 0.92 * image.width, 0.16 * image.height)
        position = (image.width / 2, y * image.height)
        for colour, stroke_ratio in (("black", 0.11), ("white", 0.03)):
            stroke_width = round(stroke_ratio * font.size)
            draw.text(position, text, colour, font, anchor, stroke_width=stroke_width)
    return image


def paste_into_screenshot(image: Image.Image, rng: Generator) -> Image.Image:
    return (paste_into_phone_post if rng.random() < 0.5 else paste_into_web_page)(image, rng)


def add_sticker(image: Image.Image, rng: Generator) -> Image.Image:
    """Draw an opaque emoji whose diameter is 35% to 55% of the short side."""
    diameter = round(min(image.size) * rng.uniform(0.35, 0.55))
    sticker = Image.new("RGBA", (256, 256))
    draw = ImageDraw.Draw(sticker)
    draw.ellipse((2, 2, 253, 253), _sample_colour(rng, 120, 256), "white", 10)
    for left in (68, 148):
        draw.ellipse((left, 70, left + 40, 125), "white", "black", 4)
        draw.ellipse((left + 12, 90, left + 34, 118), "black")
    draw.chord((58, 90, 198, 215), 10, 170, "darkred", "black", 5)
    sticker = sticker.rotate(rng.uniform(-30, 30)).resize((diameter, diameter))
    offset = rng.integers(0, np.subtract(image.size, diameter) + 1)
    return _composite_layer(image, sticker, *offset.tolist())


def shift_colours(image: Image.Image, rng: Generator) -> Image.Image:
    """Change the saturation, contrast and brightness, and each channel's gamma."""
    for enhancer, factor_range in (
        (ImageEnhance.Color, (0.4, 1.8)),
        (ImageEnhance.Contrast, (0.65, 1.4)),
        (ImageEnhance.Brightness, (0.7, 1.35)),
    ):
        image = enhancer(image).enhance(rng.uniform(*factor_range))
    curves = 255 * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.35, 0.35, (3, 1)))
    return image.point(np.rint(curves).astype(int).ravel().tolist())


def warp_perspective(image: Image.Image, rng: Generator) -> Image.Image:
    """Move each corner inward by up to 15% of each side."""
    unit_corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    moved_corners = np.abs(unit_corners - rng.uniform(0, 0.15, (4, 2)))
    homography = cv2.getPerspectiveTransform(
        np.float32(unit_corners * image.size), np.float32(moved_corners * image.size)
    )
    pixels = cv2.warpPerspective(
        np.asarray(image), homography, image.size, borderValue=_sample_colour(rng)
    )
    return Image.fromarray(pixels)


def shrink_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Resize the long side to 128 pixels."""
    return ImageOps.contain(image, (128, 128), Image.Resampling.LANCZOS)


def blur_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Blur with a standard deviation of 1.2 to 2.5 pixels for each 384 of the long side."""
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(1.2, 2.5) * max(image.size) / 384))


def apply_two_edits(image: Image.Image, rng: Generator) -> Image.Image:
    """Apply two different `SINGLE_EDITS` in random order."""
    for name in rng.choice(list(SINGLE_EDITS), 2, replace=False):
        image = SINGLE_EDITS[name](image, rng)
    return image


def add_logo(image: Image.Image, rng: Generator) -> Image.Image:
    """Draw an opaque emblem and brand name in a corner, 40% of the short side wide."""
    logo = Image.new("RGBA", (400, 200))
    draw = ImageDraw.Draw(logo)
    draw.rounded_rectangle((0, 0, 399, 199), 24, _sample_colour(rng, 0, 110), "white", 5)
    for _ in range(3):
        vertices = rng.integers((15, 20), (150, 180), (4, 2))
        draw.polygon(vertices.ravel().tolist(), _sample_colour(rng, 130, 256))
    for text, y in ((_sample_brand(rng).upper(), 70), (_sample_text(rng, 2), 140)):
        draw.text((270, y), text, "white", _fit_font(text, 220, 70), "mm", stroke_width=1)
    width, margin = round(0.4 * min(image.size)), round(0.03 * min(image.size))
    logo = logo.resize((width, width // 2), Image.Resampling.LANCZOS)
    offset = margin + rng.integers(0, 2, 2) * (np.subtract(image.size, logo.size) - 2 * margin)
    return _composite_layer(image, logo, *offset.tolist())


def add_text_watermark(image: Image.Image, rng: Generator) -> Image.Image:
    """Draw two lines of semi-transparent text across the centre."""
    layer = Image.new("RGBA", image.size)
    draw = ImageDraw.Draw(layer)
    alpha = int(rng.integers(120, 180))
    for text, anchor in ((_sample_brand(rng).upper(), "md"), (f"{_sample_brand(rng)}.com", "ma")):
        font = _fit_font(text, 0.85 * image.width, 0.25 * image.height)
        position = (image.width / 2, image.height / 2)
        draw.text(
            position, text, (255, 255, 255, alpha), font, anchor,
            stroke_width=max(1, round(font.size / 30)), stroke_fill=(0, 0, 0, alpha),
        )  # fmt: skip
    layer = layer.rotate(rng.uniform(-20, 20), Image.Resampling.BICUBIC)
    return _composite_layer(image, layer)


def add_tiled_watermark(image: Image.Image, rng: Generator) -> Image.Image:
    """Repeat a stock agency's semi-transparent name on a diagonal grid."""
    side, text = 2 * max(image.size), _sample_brand(rng)
    font = _load_font(round(min(image.size) * rng.uniform(0.07, 0.1)))
    x_step, y_step = round(1.4 * font.getlength(text)), round(2.6 * font.size)
    alpha = int(rng.integers(120, 180))
    tile = Image.new("RGBA", (x_step, y_step))
    ImageDraw.Draw(tile).text(
        (2, 2), text, (255, 255, 255, alpha), font, stroke_width=1, stroke_fill=(0, 0, 0, alpha)
    )
    layer = Image.new("RGBA", (side, side))
    for row_index, y in enumerate(range(0, side, y_step)):
        for x in range(-(row_index % 2) * x_step // 2, side, x_step):
            layer.paste(tile, (x, y))
    layer = layer.rotate(rng.uniform(15, 40) * rng.choice([-1, 1]), Image.Resampling.BILINEAR)
    left, top = (side - image.width) // 2, (side - image.height) // 2
    return _composite_layer(image, layer.crop((left, top, left + image.width, top + image.height)))


def paste_into_phone_post(image: Image.Image, rng: Generator) -> Image.Image:
    """Return a 480 × 960 screenshot of a social-media post that shows `image`."""
    background, foreground = ("white", "black") if rng.random() < 0.6 else ("#15181c", "white")
    screen = Image.new("RGB", (480, 960), background)
    draw, accent = ImageDraw.Draw(screen), _sample_colour(rng, 40, 220)
    draw.text((18, 8), f"{rng.integers(24)}:{rng.integers(60):02}", foreground, _load_font(16))
    for bar_index in range(4):
        left = 385 + 6 * bar_index
        draw.rectangle((left, 20 - 3 * bar_index, left + 3, 24), foreground)
    draw.rounded_rectangle((425, 10, 460, 25), 4, accent, foreground, 2)
    draw.text((18, 42), _sample_brand(rng).title(), foreground, _load_font(30), stroke_width=0.6)
    _draw_icons(draw, (350, 48, 470, 74), 3, foreground, rng)
    draw.line((0, 90, 480, 90), "grey")
    draw.ellipse((16, 102, 62, 148), accent, foreground, 2)
    draw.text((74, 104), f"@{_sample_brand(rng)}", foreground, _load_font(19), stroke_width=0.4)
    draw.text((74, 129), _sample_text(rng, 3), "grey", _load_font(14))
    top = int(rng.integers(190, 260))
    _draw_paragraph(draw, (16, 158, 464, top), 18, foreground, rng)
    _draw_icons(draw, (18, top + 450, 200, top + 476), 4, foreground, rng)
    likes = f"{rng.integers(100, 90_000):,} likes"
    draw.text((16, top + 488), likes, foreground, _load_font(17), stroke_width=0.4)
    _draw_paragraph(draw, (16, top + 518, 464, 885), 16, foreground, rng)
    draw.line((0, 895, 480, 895), "grey")
    _draw_icons(draw, (36, 912, 500, 942), 5, foreground, rng)
    _paste_centred(screen, image, (12, top, 468, top + 436))
    return screen


def paste_into_web_page(image: Image.Image, rng: Generator) -> Image.Image:
    """Return a 1024 × 720 screenshot of a browser, with `image` in an article among much text."""
    screen = Image.new("RGB", (1024, 720), _sample_colour(rng, 240, 256))
    draw, accent, brand = ImageDraw.Draw(screen), _sample_colour(rng, 0, 150), _sample_brand(rng)
    draw.rectangle((0, 0, 1024, 68), "#dee1e6")
    for left in range(10, 700, 180):
        draw.rounded_rectangle((left, 5, left + 170, 30), 6, "#f4f5f7")
        draw.ellipse((left + 6, 11, left + 19, 24), _sample_colour(rng))
        draw.text((left + 26, 11), _sample_text(rng, 2).title(), "black", _load_font(12))
    _draw_icons(draw, (12, 42, 105, 58), 3, "#444444", rng)
    draw.rounded_rectangle((110, 37, 960, 63), 13, "white")
    address = f"{brand}.example/{_sample_text(rng, 5).replace(' ', '-')}"
    draw.text((126, 42), address, "#333333", _load_font(14))
    draw.rectangle((0, 69, 1024, 120), accent)
    draw.text((24, 78), brand.upper(), "white", _load_font(28), stroke_width=0.8)
    for left in range(340, 960, 110):
        draw.text((left, 86), _sample_text(rng, 1).title(), "white", _load_font(16))
    left, sidebar_left = (30, 770) if rng.random() < 0.5 else (280, 24)
    headline = _sample_text(rng, 7).capitalize()
    draw.text((left, 135), headline, "black", _fit_font(headline, 700, 30), stroke_width=0.6)
    width = int(rng.integers(400, 520))
    bottom = 185 + round(0.8 * width)
    _draw_paragraph(draw, (left + width + 16, 185, left + 710, bottom), 14, "#222222", rng)
    _draw_paragraph(draw, (left, bottom + 14, left + 710, 715), 14, "#222222", rng)
    for top in range(140, 640, 115):
        draw.rectangle((sidebar_left, top, sidebar_left + 56, top + 56), _sample_colour(rng))
        _draw_paragraph(
            draw, (sidebar_left + 66, top, sidebar_left + 225, top + 95), 13, accent, rng
        )
    _paste_centred(screen, image, (left, 185, left + width, bottom))
    return screen


SINGLE_EDITS: dict[str, Edit] = {
    "mirror": mirror_image,
    "quarter-turns": rotate_by_quarter_turns,
    "rotation": rotate_by_small_angle,
    "grey": convert_to_grey,
    "crop": crop_image,
    "border": add_border,
    "caption": add_caption,
    "screenshot": paste_into_screenshot,
    "sticker": add_sticker,
    "colours": shift_colours,
    "perspective": warp_perspective,
    "shrink": shrink_image,
    "blur": blur_image,
}
EDITS: dict[str, Edit] = SINGLE_EDITS | {"two-edits": apply_two_edits}
# These consume the generator identically for every image, so one seed gives one overlay.
OVERLAYS: dict[str, Edit] = {
    "logo": add_logo,
    "text-watermark": add_text_watermark,
    "tiled-watermark": add_tiled_watermark,
    "caption": add_caption,
    "phone-frame": paste_into_phone_post,
    "browser-frame": paste_into_web_page,
}


def apply_overlay(image: Image.Image, name: str, seed: int) -> Image.Image:
    """Draw `OVERLAYS[name]`. Equal values of `seed` give the same text, layout and colours."""
    return OVERLAYS[name](image, np.random.default_rng([list(OVERLAYS).index(name), seed]))


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.load_default(size)


def _fit_font(text: str, max_width: float, max_size: float) -> ImageFont.FreeTypeFont:
    size = min(max_size, 100 * max_width / _load_font(100).getlength(text))
    return _load_font(max(4, int(size)))


def _sample_colour(rng: Generator, low: int = 0, high: int = 256) -> Colour:
    return tuple(rng.integers(low, high, 3).tolist())


def _sample_text(rng: Generator, word_count: int) -> str:
    return " ".join(_WORDS[index] for index in rng.integers(len(_WORDS), size=word_count))


def _sample_brand(rng: Generator) -> str:
    return "".join(rng.choice(_SYLLABLES, 3, replace=False))


def _composite_layer(
    image: Image.Image, layer: Image.Image, left: int = 0, top: int = 0
) -> Image.Image:
    image = image.copy()
    image.paste(layer, (left, top), layer)
    return image


def _paste_centred(screen: Image.Image, image: Image.Image, box: Box) -> None:
    left, top, right, bottom = box
    resized = ImageOps.contain(image, (right - left, bottom - top))
    screen.paste(
        resized, ((left + right - resized.width) // 2, (top + bottom - resized.height) // 2)
    )


def _draw_paragraph(
    draw: ImageDraw.ImageDraw, box: Box, font_size: int, colour: Colour | str, rng: Generator
) -> None:
    left, top, right, bottom = box
    font, line_height = _load_font(font_size), round(1.45 * font_size)
    for y in range(top, bottom - line_height + 1, line_height):
        words = _sample_text(rng, (right - left) // (2 * font_size)).split()
        line_widths = np.cumsum([_measure_word(word, font_size) for word in words])
        word_count = np.searchsorted(line_widths, right - left)
        draw.text((left, y), " ".join(words[:word_count]), colour, font)


@cache
def _measure_word(word: str, font_size: int) -> float:
    return _load_font(font_size).getlength(f"{word} ")


def _draw_icons(
    draw: ImageDraw.ImageDraw, box: Box, icon_count: int, colour: str, rng: Generator
) -> None:
    left, top, right, bottom = box
    radius = (bottom - top) / 2
    for x in np.linspace(left, right, icon_count, endpoint=False) + radius:
        side_count = int(rng.integers(3, 8))
        draw.regular_polygon((x, top + radius, radius), side_count, outline=colour, width=2)
        draw.circle((x, top + radius), radius / 4, colour)
