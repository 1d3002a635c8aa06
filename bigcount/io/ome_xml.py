"""The OME-XML of a TIFF: its calibration, and the set of files to which it belongs."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import tifffile

from bigcount.errors import BigcountError
from bigcount.io.image import Step


@dataclass(frozen=True)
class OmeSet:
    header: Path  #: the master or companion file
    xml: str
    members: list[Path]  #: the other files that hold planes


def find_set(path: Path, xml: str | None = None) -> OmeSet:
    """Follow a file's OME-XML to the file that describes all planes. Without ``xml``, the file is a companion."""
    xml = xml or path.read_text("utf-8-sig")
    root = ElementTree.fromstring(xml)
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        header = path.parent / pointer.attrib["MetadataFile"]
        if not header.is_file():
            raise BigcountError(f"{path} is one part of an OME-TIFF set that lacks {header.name}; put that beside it.")
        path, xml = header, _read_xml(header)
        root = ElementTree.fromstring(xml)
    # A file that was renamed still knows itself by its UUID.
    others = [link for link in root.iterfind(".//{*}TiffData/{*}UUID") if link.text != root.get("UUID", "")]
    names = dict.fromkeys(link.attrib["FileName"] for link in others if link.get("FileName", path.name) != path.name)
    return OmeSet(path, xml, [path.parent / name for name in names])


def _read_xml(path: Path) -> str:
    try:
        with tifffile.TiffFile(path) as tiff:
            return tiff.ome_metadata or ""
    except tifffile.TiffFileError:
        return path.read_text("utf-8-sig")


@dataclass(frozen=True)
class OmeImage:
    name: str | None
    well: str | None
    steps: tuple[Step, ...]
    channels: list[str]


def describe_images(xml: str) -> list[OmeImage]:
    """Describe the images that have planes in TIFF files."""
    root = ElementTree.fromstring(xml)
    wells = {
        image.get("ID"): f"{_row_letters(int(well.attrib['Row']))}{int(well.attrib['Column']) + 1}"
        for well in root.iterfind("{*}Plate/{*}Well")
        for image in well.iterfind("{*}WellSample/{*}ImageRef")
    }
    images = []
    for image in root.iterfind("{*}Image"):
        if (pixels := image.find("{*}Pixels[{*}TiffData]")) is None:
            continue
        steps = tuple(
            (float(pixels.attrib[key]), pixels.get(f"{key}Unit", "µm")) if key in pixels.attrib else None
            for key in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
        )
        channels = [channel.get("Name") or channel.get("Fluor", "") for channel in pixels.iterfind("{*}Channel")]
        images.append(OmeImage(image.get("Name"), wells.get(image.get("ID")), steps, channels))
    return images


def _row_letters(row: int) -> str:
    return (_row_letters(row // 26 - 1) if row >= 26 else "") + chr(ord("A") + row % 26)
