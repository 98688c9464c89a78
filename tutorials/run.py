"""Run the tutorials, or those named, to check that they work. With --refresh, also store their new outputs.

Local copies of the real screens are used if they are in ../shared/data. Otherwise the tutorials on real screens are
skipped, unless $SC_CIRRL_DATA names a folder to download them to.
"""

import argparse
import base64
import io
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient
from PIL import Image

HERE = Path(__file__).resolve().parent
COPIES = HERE.parents[1] / "shared" / "data"
#: What tqdm prints: a nested bar, a bar, and the blanks that erase one.
BAR = re.compile(r"\n\r[^\r\n]*\x1b\[A|\r[^\r\n]*?(it/s|s/it)\] *|\r *")


def use_local_copies():
    if COPIES.exists():
        os.environ.setdefault("SC_CIRRL_DATA", str(COPIES / "originals"))
        os.environ.setdefault("RPE1_FILE", str(COPIES / "replogle2022_rpe1.csv"))  # an excerpt, so not in the cache


def smaller(png):
    """A plot with a palette of 256 colours, at about a third of the size."""
    image, buffer = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB"), io.BytesIO()
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def tidy(outputs):
    """A cell's outputs, with each run of printed text joined and free of progress bars, and the plots made small."""
    kept = []
    for output in outputs:
        if kept and "text" in output and output.name == kept[-1].get("name"):
            kept[-1].text += output.text
        else:
            kept.append(output)
    for output in kept:
        if "text" in output:  # the log goes to stderr, which viewers would paint as an error
            output.name, output.text = "stdout", BAR.sub("", output.text)
        elif "image/png" in output.data:
            output.data["image/png"] = smaller(output.data["image/png"])
    return [output for output in kept if output.get("text", "a plot or table").strip()]


def run(path, refresh):
    notebook = nbformat.read(path, as_version=4)
    if "SC_CIRRL_DATA" not in os.environ and any("sc_cirrl.datasets" in cell.source for cell in notebook.cells):
        print(f"skipped {path.name}: set SC_CIRRL_DATA to a folder to download its screen to", flush=True)
        return
    with TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=600, record_timing=False, resources={"metadata": {"path": folder}}).execute()
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = tidy(cell.outputs)
    for line in nbformat.writes(notebook).splitlines():
        if "image/png" not in line and any(place in line for place in (folder, sys.prefix, str(HERE.parent))):
            raise SystemExit(f"{path.name} prints a path of this machine, perhaps in a warning: {line.strip()}")
    if refresh:
        nbformat.write(notebook, path)
    print(f"ran {path.name}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(HERE.glob("*.ipynb")))
    parser.add_argument("--refresh", action="store_true")
    arguments = parser.parse_args()
    use_local_copies()
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1", PYTHONWARNINGS="ignore:IProgress not found")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(run, refresh=arguments.refresh), arguments.notebooks))
