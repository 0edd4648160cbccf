"""Compare the fidelity of two versions of one image, from their encodings and pixels."""

import io

import cv2
import numpy as np
from PIL import Image

from cbir.arrays import Doubles, Pixels
from cbir.images.attributes import Encoding
from cbir.images.frames import Frame, compute_luma

_TILE_SIDE = 128  # a multiple of JPEG's largest block
_MIN_DETAIL = 2.0  # a blurrier image resembles an enlargement whether it is one or not
_MAX_ENLARGED_DETAIL = 0.65  # enlargements measure about 0.45, and true originals over 0.85
_INVERSE_ROTATIONS = {
    Image.Transpose.ROTATE_90: Image.Transpose.ROTATE_270,
    Image.Transpose.ROTATE_270: Image.Transpose.ROTATE_90,
}


def is_quantized_photo(frame: Frame) -> bool:
    """Return whether the palette of `frame` is a lossy encoding. A drawing's palette is exact."""
    return frame.has_palette and frame.is_photographic


def is_finer(first: Frame, second: Frame) -> bool:
    """Return whether the encoding of `first` preserves more than that of `second`."""
    if is_quantized_photo(first) != is_quantized_photo(second):
        return is_quantized_photo(second)
    first_step, second_step = first.encoding.quantization_step, second.encoding.quantization_step
    if first.encoding.is_lossy != second.encoding.is_lossy:
        return second.encoding.is_lossy
    if first_step is None or second_step is None:  # WebP, AVIF and HEIF discard by smoothing
        return _measure_sharpness(first) > 1.03 * _measure_sharpness(second)
    if abs(first_step - second_step) <= 0.05 * second_step:
        return 0 <= first.encoding.subsampling < second.encoding.subsampling
    return first_step < second_step


def is_encoding_of(frame: Frame, source: Frame) -> bool:
    """Return whether `source`, with the encoding of `frame`, reproduces it. Sizes are equal."""
    if not frame.encoding.quantization_tables:
        return not frame.encoding.is_lossy and np.array_equal(frame.pixels, source.pixels)
    tiles = _select_tiles(*(_restore_orientation(f.pixels, frame) for f in (frame, source)))
    actual, original, encoded = (
        compute_luma(pixels) for pixels in (*tiles, _encode_jpeg(tiles[1], frame.encoding))
    )
    return cv2.norm(encoded, actual) <= 0.15 * cv2.norm(original, actual)


def simulate_encoding(pixels: Pixels, frame: Frame) -> Pixels:
    """Return upright `pixels` after a round trip through the JPEG encoding of `frame`."""
    encoded = _encode_jpeg(_restore_orientation(pixels, frame), frame.encoding)
    if frame.orientation is None:
        return encoded
    return np.asarray(Image.fromarray(encoded).transpose(frame.orientation))


def has_extra_detail(frame: Frame, expected: Pixels) -> bool:
    """Return whether `frame` differs from `expected` by more than its own encoding would add."""
    actual, original = _select_tiles(frame.pixels, expected)
    # Off its own block grid, an earlier JPEG's artifacts are ordinary detail.
    shifted = np.roll(original, (3, 3), axis=(0, 1))
    encoded = _encode_jpeg(shifted, frame.encoding) if frame.encoding.is_lossy else shifted
    noise = _measure_errors(shifted, encoded)
    return bool((_measure_errors(actual, original) > 1.3 * noise + 0.7).any())


def is_enlargement(large: Frame, small: Frame) -> bool:
    """Return whether `large` has no detail finer than the pixels of `small`.

    A photo has about as much detail at one scale as at the next. An enlargement lacks the finest.
    """
    scale = float(np.sqrt(small.luma.size / large.luma.size))
    finest, next_finest = _measure_detail(large, scale), _measure_detail(small, scale)
    return next_finest > _MIN_DETAIL and finest < _MAX_ENLARGED_DETAIL * scale * next_finest


def _measure_errors(first: Pixels, second: Pixels) -> Doubles:
    """Return the root mean square difference of luma, and that of all three channels."""
    lumas = [compute_luma(pixels) for pixels in (first, second)]
    return np.array([cv2.norm(a, b) / np.sqrt(a.size) for a, b in (lumas, (first, second))])


def _measure_detail(frame: Frame, scale: float) -> float:
    """Return the mean error, in levels, that resizing `frame` by `scale` and back leaves."""
    image, lanczos = Image.fromarray(frame.luma), Image.Resampling.LANCZOS
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    restored = np.asarray(image.resize(size, lanczos).resize(image.size, lanczos))
    return cv2.norm(frame.luma, restored, cv2.NORM_L1) / frame.luma.size


def _measure_sharpness(frame: Frame) -> float:
    return cv2.norm(cv2.Laplacian(frame.luma, cv2.CV_16S), cv2.NORM_L1) / frame.luma.size


def _restore_orientation(pixels: Pixels, frame: Frame) -> Pixels:
    """Return upright `pixels` in the orientation that `frame` is stored in."""
    if frame.orientation is None:
        return pixels
    inverse = _INVERSE_ROTATIONS.get(frame.orientation, frame.orientation)
    return np.asarray(Image.fromarray(pixels).transpose(inverse))


def _select_tiles(first: Pixels, second: Pixels) -> tuple[Pixels, Pixels]:
    """Return the tile of each image in which the two differ most, aligned to JPEG's blocks."""
    errors = cv2.cvtColor(cv2.absdiff(first, second), cv2.COLOR_RGB2GRAY)
    sums = cv2.integral(errors, sdepth=cv2.CV_64F)
    rows, columns = (np.append(np.arange(0, n, _TILE_SIDE), n) for n in errors.shape)
    totals = np.diff(np.diff(sums[np.ix_(rows, columns)], axis=0), axis=1)
    row, column = np.unravel_index(totals.argmax(), totals.shape)
    tile = np.s_[rows[row] : rows[row + 1], columns[column] : columns[column + 1]]
    return first[tile], second[tile]


def _encode_jpeg(pixels: Pixels, encoding: Encoding) -> Pixels:
    """Return `pixels` after a round trip through `encoding`, or a typical JPEG if it is none."""
    buffer, tables = io.BytesIO(), [list(table) for table in encoding.quantization_tables]
    Image.fromarray(pixels).save(
        buffer, "JPEG", qtables=tables or None, subsampling=encoding.subsampling
    )
    data = np.frombuffer(buffer.getbuffer(), np.uint8)
    return np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB))
