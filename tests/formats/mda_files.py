"""Write .mda files as EPICS's saveData does."""

import struct

import numpy as np


def ints(*values):
    return struct.pack(f">{len(values)}I", *values)


def text(*words):
    raw = (word.encode() for word in words)
    return b"".join(ints(len(w), len(w)) + w + bytes(-len(w) % 4) if w else ints(0) for w in raw)


def scan(rank, points, motors=(), detectors=(), lower=(), done=None):
    """A function from the scan's offset to its bytes. A PV may be given as (PV, description)."""
    motors, detectors = dict(motors), dict(detectors)
    body = text("ioc:scan", "OCT 28, 2015") + ints(len(motors), len(detectors), 1)
    for i, pv in enumerate(motors):
        body += ints(i) + text(pv, "", "LINEAR", "mm" * ("Calc" not in pv), "", "", "")
    for i, pv in enumerate(detectors):
        body += ints(i) + text(*((pv, "") if isinstance(pv, str) else pv), "")
    body += ints(0) + text("ioc:trigger") + struct.pack(">f", 1)
    for columns, dtype in ((motors, ">f8"), (detectors, ">f4")):
        body += b"".join(np.asarray(values, dtype).tobytes() for values in columns.values())

    def at(offset):
        pointers, below = [0] * points * (rank > 1), b""
        start = offset + 12 + 4 * len(pointers) + len(body)
        for i, each in enumerate(lower):
            pointers[i] = start + len(below)
            below += each(pointers[i])
        return ints(rank, points, points if done is None else done, *pointers) + body + below

    return at


def write_mda(path, sizes, outermost, extras=()):
    start = 20 + 4 * len(sizes)
    scans, saved = outermost(start), ints(len(extras))
    for pv, (value, units) in dict(extras).items():
        is_text = isinstance(value, str)
        number = b"" if is_text else ints(34, 1) + text(units) + struct.pack(">d", value)
        saved += text(pv, "") + (number or ints(0) + text(value))
    header = struct.pack(">f", 1.3) + ints(7, len(sizes), *sizes, 1, start + len(scans))
    path.write_bytes(header + scans + saved)
    return path


def step_scan(path, spectra, i0, live, measured=None):
    """`spectra` are (detector, y, x, channel). The scan stops after `measured` pixels."""
    _, ny, nx, channels = spectra.shape
    measured = ny * nx if measured is None else measured
    mcas = [f"xmap:mca{i + 1}" for i in range(len(spectra))]
    rows = []
    for y in range(-(-measured // nx)):
        done = min(measured - y * nx, nx)
        pixels = [
            scan(1, channels, (), {f"{mca}.VAL": spectra[i, y, x] for i, mca in enumerate(mcas)})
            for x in range(done)
        ]
        counters = {("ioc:scaler1.S2", "I0"): i0[y]}
        counters |= {f"{mca}.ELTM": live[i, y] for i, mca in enumerate(mcas)}
        rows.append(scan(2, nx, {"ioc:m1.VAL": 0.5 * np.arange(nx)}, counters, pixels, done))
    outer = scan(3, ny, {"ioc:m2.VAL": 2 + 0.25 * np.arange(ny)}, (), rows, measured // nx)
    extras = {"ID:Energy": (13.0, "keV"), "ioc:BraggEAO.VAL": (12.5, "keV")}
    for i, mca in enumerate(mcas):
        extras |= {f"{mca}.CALO": (0.1 * i, ""), f"{mca}.CALS": (0.01, "")}
    return write_mda(path, (ny, nx, channels), outer, extras)


def fly_scan(path, counts, seconds):
    """As at the APS's 2-ID-E, whose scaler has no readings for the last two points of a row."""
    ny, nx = counts.shape[0], counts.shape[1] + 2
    columns = {"2xfm:mcs:mca1.VAL": 25e6 * seconds, "2xfm:mcs:mca2.VAL": counts}
    rows = [
        scan(
            1,
            nx,
            {"2xfm:FLYuserCalc10.A": 0.5 * np.arange(nx)},
            {pv: np.pad(values[y], (0, 2)) for pv, values in columns.items()},
        )
        for y in range(ny)
    ]
    extras = {"2xfm:A1sens_num.VAL": ("50", ""), "2xfm:A1sens_unit.VAL": ("nA/V", "")}
    return write_mda(path, (ny, nx), scan(2, ny, {"2xfm:m13.VAL": range(ny)}, (), rows), extras)
