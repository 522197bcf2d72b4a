"""Decoding image files of any mode, bit depth and size."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image

from hcl_bench.console import create_progress_bar
from hcl_bench.data.limits import check_size
from hcl_bench.data.preprocessing.images import convert_images
from hcl_bench.data.samples import hash_contents
from hcl_bench.errors import UserError, format_list, summarize_error
from hcl_bench.settings.schema import DatasetSettings, InputSpec

IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),  # HEIC is reported as unreadable, not skipped
}
DEFAULT_IMAGE_SIZE = 32
MAX_PIXELS = 500_000_000  # the largest cameras give 400 million
DRAFT_SCALE = 2  # of the target size, so that the final downscaling is antialiased
MIN_PEAK_VALUE = 64  # of 255: a 16-bit file below it probably has 14 bits or fewer
FILE_CHUNK_SIZE = 256
# By EXIF orientation value.
EXIF_TRANSPOSES = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))


def read_images(
    paths: Sequence[Path], root: Path, settings: DatasetSettings, spec: InputSpec
) -> tuple[np.ndarray, np.ndarray, Counter[str]]:
    """Return (N, H, W, C) pixels, the files' digests, and the count of excluded frames.

    Pixels are uint8, or float32 on the same scale if any image has more than 8 bits.
    """
    image_size = settings.image_size or spec.image_size or DEFAULT_IMAGE_SIZE
    channels = settings.channels or 3
    check_size(len(paths) * image_size * image_size * channels, settings.max_gb)
    pixels = np.empty((len(paths), image_size, image_size, channels), np.uint8)
    digests, is_high_depth = np.empty(len(paths), np.int64), np.zeros(len(paths), bool)
    unreadable, extra_frame_count = [], 0

    def read_image(path: Path) -> tuple[np.ndarray, int, int] | str:
        try:
            content = path.read_bytes()
            with Image.open(io.BytesIO(content)) as image:
                # The extra frames of an MPO file are previews.
                frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
                decoded = _decode_pixels(image, image_size)
            shape = channels, image_size, image_size
            resized = convert_images(decoded[None], *shape, spec.interpolation)[0]
            return resized, hash_contents([content])[0], frame_count - 1
        except Image.UnidentifiedImageError:
            return "not an image format that Pillow supports"
        except Exception as error:  # Pillow's decoders raise many exception types
            return summarize_error(error)

    with _disable_pillow_checks(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        chunks = (paths[i : i + FILE_CHUNK_SIZE] for i in range(0, len(paths), FILE_CHUNK_SIZE))
        results = (result for chunk in chunks for result in pool.map(read_image, chunk))
        for row, result in enumerate(create_progress_bar(results, total=len(paths), unit="image")):
            if isinstance(result, str):
                path = paths[row].relative_to(root) if root in paths[row].parents else paths[row]
                unreadable.append(f"{path} ({result})")
                continue
            is_high_depth[row] = result[0].dtype != np.uint8
            if is_high_depth[row] and pixels.dtype == np.uint8:
                check_size(4 * pixels.size, settings.max_gb)
                pixels = pixels.astype(np.float32)
            pixels[row], digests[row] = result[:2]
            extra_frame_count += result[2]
    if unreadable:
        raise UserError(f"cannot use {root}: unreadable: {format_list(unreadable, 10)}")
    is_mixed = is_high_depth.any() and not is_high_depth.all()
    if is_mixed and not MIN_PEAK_VALUE <= pixels[is_high_depth].max() <= 255:
        raise UserError(
            f"{paths[int(is_high_depth.argmin())]} has 8 bits, and "
            f"{paths[int(is_high_depth.argmax())]} has more on an unknown scale: "
            "save all images at the same bit depth"
        )
    return pixels, digests, Counter({"later pages or frames of a file": extra_frame_count})


def decode_image(image: Path | Image.Image, image_size: int) -> np.ndarray:
    """Return (H, W, 3) pixels with the EXIF orientation applied and transparency made white.

    `image_size` is the target size, which lets a large JPEG file decode at a lower resolution.
    """
    if not isinstance(image, Path):
        return _decode_pixels(image, None)
    with _disable_pillow_checks(), Image.open(image) as opened:
        return _decode_pixels(opened, image_size)


def _decode_pixels(image: Image.Image, image_size: int | None) -> np.ndarray:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"more than {MAX_PIXELS // 10**6} megapixels")
    if image_size:  # a JPEG decodes faster at a smaller scale
        image.draft(None, (DRAFT_SCALE * image_size,) * 2)
    is_truncated = ";16" in str(getattr(image, "tile", "")) and image.format != "BMP"
    image.load()  # also applies a TIFF's orientation
    if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in EXIF_TRANSPOSES:
        image = image.transpose(EXIF_TRANSPOSES[orientation])
    if image.mode[0] in "IF":  # high-bit-depth grayscale, which convert() would clip at 255
        gray = np.asarray(image, np.float32) / (1 if image.mode == "F" else 257)
        if not np.isfinite(gray).all():
            raise ValueError("NaN or infinite pixels")
        return np.dstack([gray] * 3)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    pixels = np.array(image.convert("RGB"))
    if is_truncated and pixels.max() < MIN_PEAK_VALUE:
        raise ValueError("dark 16-bit color image, which Pillow truncates to 8 bits: use an .npz")
    return pixels


@contextmanager
def _disable_pillow_checks() -> Iterator[None]:
    """Disable Pillow's tag warnings and its pixel limit, which rejects 200-megapixel photos."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
