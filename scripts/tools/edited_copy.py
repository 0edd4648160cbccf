"""Write the demo's edited copy of a photo to stdout, as a JPEG: edited_copy.py PHOTO"""

import sys

from PIL import Image, ImageDraw, ImageFont, ImageOps

from cbir.sources.loading import open_image


def create_edited_copy(photo: Image.Image) -> Image.Image:
    """Crop, mirror and tilt `photo`, and paste it into a page between two captions."""
    photo = ImageOps.contain(photo, (480, 290))
    cropped = ImageOps.mirror(photo.crop((0, 0, photo.width * 3 // 4, photo.height)))
    tilted = cropped.convert("RGBA").rotate(9, Image.Resampling.BICUBIC, expand=True)
    page = Image.new("RGB", (640, 480), "#f3ead7")
    page.paste(tilted, ((640 - tilted.width) // 2, (480 - tilted.height) // 2), tilted)
    style = {"font": ImageFont.load_default(46), "stroke_width": 3, "stroke_fill": "black"}
    for y, text in ((50, "FOUND ON THE WEB"), (430, "IS IT ONE OF OURS?")):
        ImageDraw.Draw(page).text((320, y), text, "white", anchor="mm", **style)
    return page


if __name__ == "__main__":
    pixels = open_image(sys.argv[1], (480, 290)).pixels
    create_edited_copy(Image.fromarray(pixels)).save(sys.stdout.buffer, "JPEG", quality=70)
