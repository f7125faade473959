"""Remake demo.png from the demo's report. It needs Chromium on PATH.

xrfmap demo && python docs/images/remake_demo.py xrfmap-demo/report.html
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

SIZE = "1200,1600"
HEIGHT = 1455
SHOWN = ", ".join(f'[alt="Map {name}"]' for name in ("Si_K", "Ca_K", "Fe_K", "Cu_K", "Au_L"))
# One row of maps leaves room for the spectrum.
ABRIDGED = f"<style>details, .cards figure:not(:has({SHOWN})) {{ display: none }}</style>"
FLAGS = (
    "--headless --hide-scrollbars --disable-gpu --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update"
)

with tempfile.TemporaryDirectory() as folder:
    page, shot = Path(folder, "page.html"), Path(folder, "shot.png")
    page.write_text(Path(sys.argv[1]).read_text("utf-8") + ABRIDGED, "utf-8")
    command = ["chromium", *FLAGS.split(), f"--user-data-dir={folder}", f"--window-size={SIZE}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    subprocess.run([*command, f"--screenshot={shot}", page.as_uri()], check=True)
    with Image.open(shot) as image:
        top = image.convert("RGB").crop((0, 0, image.width, HEIGHT))
    # A palette makes the file a third of the size.
    small = top.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3, dither=Image.Dither.NONE)
    small.save(Path(__file__).with_name("demo.png"), optimize=True)
