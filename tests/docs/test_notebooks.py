"""The notebooks run from start to end, offline, and are stored with clean outputs."""

import json
import re
import socket
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
NUMBER_PATTERN = re.compile(r"-?\d+(?:\.\d+)?")


def read_code_cells(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def get_printed_text(cell):
    return "".join(line for output in cell["outputs"] for line in output.get("text", ()))


def count_images(cell):
    return sum("image/png" in output.get("data", ()) for output in cell["outputs"])


def assert_outputs_close(*outputs):
    """Compare printed text, allowing rounding to change a prediction or a near tie in a search."""
    actual_text, expected_text = (re.sub(r"(?m)^best:.*", "best", text) for text in outputs)
    assert (
        NUMBER_PATTERN.sub("#", actual_text).split()
        == NUMBER_PATTERN.sub("#", expected_text).split()
    )
    for actual, expected in zip(
        NUMBER_PATTERN.findall(actual_text), NUMBER_PATTERN.findall(expected_text), strict=True
    ):
        last_digit = 10.0 ** -len(expected.partition(".")[2])
        assert float(actual) == pytest.approx(float(expected), rel=0.03, abs=3 * last_digit)


@parametrize_notebooks
def test_a_notebook_reproduces_its_stored_outputs(path, tmp_path, monkeypatch, capsys):
    shown = []

    def record_figures():
        for figure_number in pyplot.get_fignums():
            pyplot.figure(figure_number).draw_without_rendering()
            shown.append(figure_number)
        pyplot.close("all")

    def fail_on_network_access(*_):
        pytest.fail("A notebook tried to access the network.")

    pyplot.switch_backend("agg")
    pyplot.close("all")
    monkeypatch.setattr(pyplot, "show", record_figures)
    monkeypatch.setattr(socket.socket, "connect", fail_on_network_access)
    monkeypatch.setattr(socket, "getaddrinfo", fail_on_network_access)
    monkeypatch.delenv("JAXSVM_DATA", raising=False)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with matplotlib.rc_context():
        for cell in read_code_cells(path):
            shown.clear()
            exec(compile("".join(cell["source"]), f"{path.name}:{cell['id']}", "exec"), namespace)
            assert len(shown) == count_images(cell)
            assert_outputs_close(capsys.readouterr().out, get_printed_text(cell))
    assert not list(tmp_path.iterdir())


@parametrize_notebooks
def test_a_notebook_is_stored_small_and_clean(path):
    cells = read_code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 600_000
    assert any(map(count_images, cells))
    for cell in cells:
        assert not cell["metadata"]
        assert not re.search(r"/\w+/\w+|Warning|0x[0-9a-f]{6}", get_printed_text(cell))
        for output in cell["outputs"]:
            assert output["output_type"] == "display_data" or output["name"] == "stdout"


def test_the_manual_lists_every_notebook():
    listed = re.findall(r"\(\.\./notebooks/(.*?)\)", (ROOT / "docs/plots.md").read_text("utf-8"))
    assert listed
    assert listed == [path.name for path in NOTEBOOKS]
