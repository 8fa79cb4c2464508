"""The size at which an image has the ground resolution that a run was trained on."""

import logging

from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.io.grid import Grid, Size, scale_size
from lit_rotinv.io.source import ImageSource

log = logging.getLogger(__name__)
# Pixel sizes within this factor of the training range are not resampled.
RESOLUTION_TOLERANCE = 1.1
# Upsampling adds no detail, so the model would receive blurrier images than it was trained on.
MAX_UPSAMPLING = 2
MAX_DOWNSAMPLING = 64
# From this pixel size in metres, fields and roads are a few pixels wide, so images are upsampled.
MIN_COARSE_PIXEL_SIZE = 5
COARSE_SCALE = 4.0


def compute_footprint_ratio(source: ImageSource, info: DataInfo) -> float | None:
    """Return the network's pixel size after the training resize, over the nearest trained one."""
    if not (info.pixel_size and source.grid.pixel_size):
        return None
    size = _get_default_size(source, info)
    pixel_size = source.grid.pixel_size * (source.grid.window.area / (size[0] * size[1])) ** 0.5
    finest, coarsest = info.pixel_size
    return pixel_size / min(max(pixel_size, finest), coarsest)


def _get_default_size(source: ImageSource, info: DataInfo) -> Size:
    if info.image_size:
        return info.image_size, info.image_size
    return scale_size(source.grid.size, info.scale)


def compute_network_size(source: ImageSource, info: DataInfo, any_scale: bool = False) -> Size:
    """Return the size to which `source` is resized for the network.

    With `any_scale`, or if a pixel size is unknown, it is resized as the training images were.

    Raises:
        InputError: The pixel size is too far from that of the training images.
    """
    size = _get_default_size(source, info)
    ratio = None if any_scale else compute_footprint_ratio(source, info)
    tolerance = MAX_UPSAMPLING if info.image_size else RESOLUTION_TOLERANCE
    if ratio is None or 1 / tolerance <= ratio <= tolerance:
        return size
    pixel_size = source.grid.pixel_size
    assert pixel_size is not None
    if info.image_size:
        extent = pixel_size * source.grid.window.area**0.5
        raise source.make_error(
            f"covers {extent:.4g} m a side, but the training images cover {extent / ratio:.4g} m. "
            "Cut it to that size, or pass --any_scale"
        )
    # The limits refer to the finer of the training files' pixels and the network's.
    factor = ratio * min(info.scale, 1)
    if not 1 / MAX_DOWNSAMPLING <= factor <= MAX_UPSAMPLING:
        raise source.make_error(
            f"its pixels are {pixel_size:.4g} m, too far from the {pixel_size / factor:.4g} m of "
            "the training images to resample. Pass --any_scale to disregard the pixel size"
        )
    log.info("%s: resampling from %.4g m to %.4g m.", source.path, pixel_size, pixel_size / factor)
    return scale_size(source.grid.size, ratio * info.scale)


def select_default_scale(grid: Grid) -> float:
    """Return the factor that suits networks whose finest features are several pixels wide."""
    return COARSE_SCALE if (grid.pixel_size or 0) >= MIN_COARSE_PIXEL_SIZE else 1.0
