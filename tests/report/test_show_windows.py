import pytest

from tests.report.conftest import quietly_prepare
from tests.support import SMOLLM2
from tokentint.config.batching import Fitting
from tokentint.paint.picture import Folding
from tokentint.plan import fit
from tokentint.report.page import render_page
from tokentint.report.showing import make_pictures
from tokentint.report.stats import measure

WINDOWS = Fitting(80, overflow="window")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    messages = [
        {"role": role, "content": f"Number {n}."} for n in range(20) for role in ("user", "assistant")
    ]
    wordy = [{"role": "system", "content": "Be brief. " * 50}, *messages]
    records = [{"messages": messages}, {"messages": wordy}]
    return quietly_prepare(records, tokenizer=SMOLLM2, out=tmp_path_factory.mktemp("windows") / "store")


def test_each_window_is_drawn_as_it_is_trained(store):
    fitted, [picture] = fit(store, WINDOWS), make_pictures(store, [0], WINDOWS, None)
    assert f"{store[0].trained.sum()} trained" in picture.title
    assert f"in {len(fitted)} windows" in picture.title
    assert [sum(run.count for run in panel.rows) for panel in picture.panels] == fitted.lengths[:, 0].tolist()
    trained = [sum(run.count for run in panel.rows if run.trained) for panel in picture.panels]
    assert trained == fitted.trained.tolist()

    [folded] = make_pictures(store, [0], WINDOWS, Folding())
    assert [panel.title.split()[1] for panel in folded.panels] == ["1", "2", "3", str(len(fitted))]
    assert f"window 2 of {len(fitted)}" in render_page(measure(store, WINDOWS))


def test_a_preamble_that_is_too_long_is_named(store):
    [picture] = make_pictures(store, [1], WINDOWS, None)
    assert "its system message and tools alone take" in dict(picture.facts)["Dropped"]
