import warnings

import pytest
from click.testing import CliRunner

import tokentint as tt
from tests.support import ROOT, SMOLLM2, made_up_rows, write_jsonl
from tokentint.cli.app import app
from tokentint.cli.flags import FLAGS
from tokentint.wording import as_flags

SAMPLES = ROOT / "examples" / "data"


def quietly_prepare(source, tokenizer, out, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tt.prepare(source, tokenizer, out=out, workers=1, **settings)


@pytest.fixture
def cli(monkeypatch):
    """Runs the command in this process, and gives what it printed. A user's mistake is raised."""
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, color=False, code=0, **env):
        if color:
            env = {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm-256color"} | env
        result = CliRunner().invoke(
            app, list(map(str, arguments)), env={"COLUMNS": "100"} | env, color=True, catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result

    with as_flags(FLAGS):
        yield run


@pytest.fixture(scope="session")
def smollm2():
    return tt.load_tokenizer(SMOLLM2)


@pytest.fixture(scope="session")
def stores(gpt2, smollm2, tmp_path_factory):
    """A small store of each kind."""
    folder = tmp_path_factory.mktemp("stores")
    rows = made_up_rows(120)
    rows[5]["output"], rows[9]["output"] = None, ""
    rows[11]["instruction"] = "What is <|endoftext|> for?"
    pairs = [
        {
            "prompt": [{"role": "user", "content": "Say the colour of grass. " * n}],
            "chosen": [{"role": "assistant", "content": "Green."}],
            "rejected": [{"role": "assistant", "content": "It is usually purple."}],
        }
        for n in range(1, 12)
    ]
    jobs = {
        "alpaca": (write_jsonl(folder / "rows.jsonl", rows), gpt2, {"on_error": "skip"}),
        "chat": (SAMPLES / "chat.jsonl", smollm2, {}),
        "preference": (pairs, smollm2, {}),
        "cloze": (SAMPLES / "reviews.csv", gpt2, {"recipe": "imdb-cloze"}),
        "text": ([{"text": row["output"] * 3} for row in rows[20:40]], gpt2, {}),
        "prompts": (SAMPLES / "news.csv", gpt2, {"recipe": "cnn-dailymail", "prompt_only": True}),
    }
    return {
        name: quietly_prepare(source, tokenizer, folder / name, **settings)
        for name, (source, tokenizer, settings) in jobs.items()
    }
