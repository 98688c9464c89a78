"""Run the tutorials, or those named, and save them with their outputs in build/tutorials.

Local copies of the real screens are used if they are in ../shared/data; otherwise they are downloaded.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).resolve().parent
COPIES = {"PAPALEXI_FILE": "originals/lowmoi_example_data.rda", "RPE1_FILE": "replogle2022_rpe1.csv"}


def run(path):
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    for cell in notebook.cells:  # progress bars are only noise once they have finished
        cell.get("outputs", [])[:] = [
            out for out in cell.get("outputs", []) if not out.get("text", "").startswith("\r")
        ]
    nbformat.write(notebook, HERE.parent / "build" / "tutorials" / path.name)
    print(f"ran {path.name}", flush=True)


if __name__ == "__main__":
    for variable, name in COPIES.items():
        if (copy := HERE.parents[1] / "shared" / "data" / name).exists():
            os.environ.setdefault(variable, str(copy))
    os.environ.update(OMP_NUM_THREADS="1", PYTHONWARNINGS="ignore:IProgress not found")
    (HERE.parent / "build" / "tutorials").mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [Path(name) for name in sys.argv[1:]] or sorted(HERE.glob("*.ipynb"))))
