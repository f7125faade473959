"""Read Bruker's .spx files, which are XML."""

from xrfmap.errors import InputError
from xrfmap.formats.spectra.header import leading, numbers
from xrfmap.formats.spectra.measurement import Measurement, calibration, tube

NAME = "Bruker .spx"


def recognises(text: str) -> bool:
    return text.lstrip().startswith(("<?xml", "<TRTSpectrum", "<!DOCTYPE"))


def read(text: str) -> Measurement:
    from xml.etree import ElementTree

    # Entities can be declared nowhere else, so none is ever expanded.
    if "<!DOCTYPE" in text:
        raise InputError("it has a DOCTYPE, which Bruker's programs do not write")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"its XML is damaged or cut short: {error}") from None
    # Those further down are the background and the other curves of a fit.
    spectra = root.findall("ClassInstance[@Type='TRTSpectrum']")
    if len(spectra) != 1:
        raise InputError(f"its XML holds {len(spectra)} of Bruker's spectra, not one")

    def value(header: str, key: str) -> list[float]:
        path = f"ClassInstance[@Type='TRT{header}Header']/{key}"
        found = spectra[0].findtext(path) or spectra[0].findtext(f"TRTHeaderedClass/{path}")
        return leading(found or "", key, 1)

    try:
        counts = numbers(spectra[0].findtext("Channels") or "")
    except InputError as error:
        raise InputError(f"Channels, {error}") from None
    (expected,) = value("Spectrum", "ChannelCount") or [len(counts)]
    if not len(counts) or len(counts) != expected:
        raise InputError(f"it has {len(counts)} counts, but ChannelCount is {expected:g}")
    terms = (value("Spectrum", "CalibAbs") or [0.0]) + value("Spectrum", "CalibLin")
    live, real = (
        [ms / 1000 for ms in value("SpectrumHardware", key)] for key in ("LifeTime", "RealTime")
    )
    source = tube(value("Xrf", "Anode"), value("Xrf", "Voltage"))
    return Measurement(counts[None], [calibration(terms, "keV")], live, real, tube=source)
