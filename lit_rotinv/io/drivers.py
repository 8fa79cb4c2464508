"""Opening local files with GDAL, without letting a file name a network resource."""

import io
import warnings
import xml.etree.ElementTree as ElementTree
from functools import cache
from pathlib import Path
from typing import Any

import rasterio
from PIL import Image, ImageOps
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader, MemoryFile

from lit_rotinv.errors import InputError

GDAL_OPTIONS: dict[str, Any] = {
    "GDAL_CACHEMAX": 96 << 20,
    # Listing the directory for sidecar files would make reading a large directory quadratic.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    # GDAL's fast path for whole PNGs does not detect truncation.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,
    # Sidecar files can name URLs too. With these settings every request fails before it connects.
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "disabled://disabled",
    "GDAL_HTTPS_PROXY": "disabled://disabled",
}
# Web services, indexes of other datasets, and documents or tables that are not images.
EXCLUDED_DRIVERS = {
    "DAAS", "DERIVED", "EEDA", "EEDAI", "GDALG", "GTI", "HTTP", "KMLSUPEROVERLAY", "LIBERTIFF",
    "MEM", "MRF", "NGW", "OGCAPI", "PDF", "PLMOSAIC", "STACIT", "STACTA", "VRT", "WCS", "WMS",
    "WMTS", "XYZ",
}  # fmt: skip
# Pillow decodes EPS by running Ghostscript, and only identifies the others.
EXCLUDED_PILLOW_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF", "WMF"}
MAX_VRT_DEPTH = 4
SIDECAR_SUFFIXES = (".msk", ".MSK", ".ovr", ".OVR")

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


@cache
def _list_drivers() -> list[str]:
    with rasterio.Env() as environment:
        return [name for name in environment.drivers() if name not in EXCLUDED_DRIVERS]


@cache
def list_pillow_suffixes() -> dict[str, str]:
    """Return the format of each file suffix that Pillow decodes."""
    suffixes = Image.registered_extensions().items()
    return {suffix: name for suffix, name in suffixes if name not in EXCLUDED_PILLOW_FORMATS}


def open_dataset(path: Path) -> DatasetReader:
    """Open a local raster. Call it inside `rasterio.Env(**GDAL_OPTIONS)`.

    Pillow decodes the formats that GDAL lacks. The pages of a TIFF become bands.

    Raises:
        InputError: The file is missing or unreadable, or is a VRT with a source that is not local.
    """
    if not path.is_file():
        cause = "a symbolic link without a target" if path.is_symlink() else "no such file"
        raise InputError(f"{path}: {cause}")
    is_vrt = path.suffix.lower() == ".vrt"
    if is_vrt:
        _check_vrt_sources(path, MAX_VRT_DEPTH)
    try:
        dataset = DatasetReader(str(path.absolute()), ["VRT"] if is_vrt else _list_drivers())
    except UnicodeError as error:
        raise InputError(f"{path}: the file name is not valid UTF-8; rename it") from error
    except RasterioError as error:
        return _decode_with_pillow(path, error)
    _check_sidecars(path, dataset)
    if dataset.driver == "GTiff" and dataset.subdatasets:
        return _stack_pages(path, dataset)
    if not dataset.count:
        raise InputError(f"{path}: holds {len(dataset.subdatasets)} subdatasets, and no band")
    return dataset


def _check_sidecars(path: Path, dataset: DatasetReader) -> None:
    """GDAL opens masks and overviews with any driver, and `no_proxy` bypasses `GDAL_OPTIONS`."""
    names = [f"{path}{suffix}" for suffix in SIDECAR_SUFFIXES]
    sidecars = [Path(name) for name in names if Path(name).is_file()]
    if name := dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
        raise InputError(f"{path}: names the external overview file {name!r}; remove that tag")
    for sidecar in sidecars:
        try:
            with DatasetReader(str(sidecar.absolute()), ["GTiff", "HFA"]) as opened:
                _check_sidecars(sidecar, opened)
        except RasterioError as error:
            raise InputError(f"{sidecar}: not a readable TIFF; rebuild or remove it") from error


def _decode_with_pillow(path: Path, gdal_error: Exception) -> DatasetReader:
    # A TIFF that GDAL rejects is corrupt, and Pillow would drop its georeferencing.
    formats = sorted(set(list_pillow_suffixes().values()) & set(Image.OPEN) - {"TIFF", "JPEG2000"})
    buffer = io.BytesIO()
    try:
        with Image.open(path, formats=formats) as image:
            ImageOps.exif_transpose(image).save(buffer, "TIFF")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable image ({gdal_error})") from error
    memory_file = MemoryFile(buffer.getvalue())
    dataset = memory_file.open()
    dataset.memory_file = memory_file  # The dataset reads from this buffer.
    return dataset


def _stack_pages(path: Path, dataset: DatasetReader) -> DatasetReader:
    size = {"rasterXSize": str(dataset.width), "rasterYSize": str(dataset.height)}
    root = ElementTree.Element("VRTDataset", size)
    if dataset.crs:
        ElementTree.SubElement(root, "SRS").text = dataset.crs.to_wkt()
    coefficients = ",".join(map(str, dataset.transform.to_gdal()))
    ElementTree.SubElement(root, "GeoTransform").text = coefficients
    for number in range(1, len(dataset.subdatasets) + 1):
        name = f"GTIFF_DIR:{number}:{path.absolute()}"
        with DatasetReader(name, ["GTiff"]) as page:
            if (page.shape, page.dtypes) != (dataset.shape, dataset.dtypes[:1]):
                raise InputError(
                    f"{path}: page {number} is {page.width}×{page.height} with {page.count} "
                    f"band(s) of {page.dtypes[0]}. Pages are read as bands, so each must be one "
                    f"band of {dataset.width}×{dataset.height} and {dataset.dtypes[0]}"
                )
            data_type = typename_fwd[dtype_rev[page.dtypes[0]]]
            band = ElementTree.SubElement(root, "VRTRasterBand", dataType=data_type)
            tags = {"NoDataValue": page.nodata, "Scale": page.scales[0], "Offset": page.offsets[0]}
        for tag, value in tags.items():
            if value is not None:
                ElementTree.SubElement(band, tag).text = str(value)
        source = ElementTree.SubElement(band, "SimpleSource")
        ElementTree.SubElement(source, "SourceFilename").text = name
    return DatasetReader(ElementTree.tostring(root, "unicode"), ["VRT"])


def _check_vrt_sources(path: Path, depth: int) -> None:
    if not depth:
        raise InputError(f"{path}: VRT files are nested more than {MAX_VRT_DEPTH} deep")
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise InputError(f"{path}: not a valid VRT ({error})") from error
    names: set[Path] = set()
    for element in root.iter():
        # GDAL ignores case, and does not distinguish attributes from elements.
        attributes = {key.lower(): value for key, value in element.attrib.items()}
        fields = attributes | {element.tag.rpartition("}")[2].lower(): element.text or ""}
        for name in (fields[key] for key in ("sourcefilename", "sourcedataset") if key in fields):
            is_relative = attributes.get("relativetovrt", "0") != "0"
            source = path.parent / name.strip() if is_relative else Path(name.strip())
            if "://" in name or name.strip().startswith("/vsi") or not source.is_file():
                raise InputError(f"{path}: source {name!r} is not an existing local file")
            names.add(source)
    for source in names:
        if source.suffix.lower() == ".vrt":
            _check_vrt_sources(source, depth - 1)
        else:
            open_dataset(source).close()
