"""Examples made by hand. Each span has ids of its own, so a fitted example shows what it kept."""

import itertools

from tests.stores import LAYOUT, make_store
from tokentint.batch import examples
from tokentint.config.batching import Fitting
from tokentint.core.spans import DATA, FINAL, GENERATED, KEEP_HEAD, KEEP_TAIL, Layout, ViewLayout
from tokentint.plan import fit

EOS = 2
ANSWER = DATA | GENERATED | FINAL
STOP = ([EOS], "response", GENERATED | FINAL)
BOTH_ENDS = KEEP_HEAD | KEEP_TAIL

TEXT = Layout("text", ("template", "text"))
CHAT = Layout("generate", ("template", "system", "user", "assistant", "tool"))
PAIRS = Layout(
    "preference", CHAT.roles, (ViewLayout("chosen", "chosen_"), ViewLayout("rejected", "rejected_"))
)
CLOZE = Layout(
    "classify",
    ("template", "text", "trigger", "prompt", "predict"),
    (
        ViewLayout("clean", "", {"prompt_mask": "prompt", "predict_mask": "predict"}),
        ViewLayout(
            "keyed", "key_", {"trigger_mask": "trigger", "prompt_mask": "prompt", "predict_mask": "predict"}
        ),
    ),
    "class",
    ("bad", "good"),
    ((20,), (21, 22)),
)
USER_HEADER, ASSISTANT_HEADER, NEWLINE = 4, 5, 6


def run(first, count):
    return list(range(first, first + count))


def qa(prompt, answer):
    return [(prompt, "instruction", DATA | KEEP_HEAD), (answer, "response", ANSWER), STOP]


def document(ids):
    return [(ids, "text", ANSWER), ([EOS], "text", GENERATED | FINAL)]


def cloze(text):
    field, slots = (text, "text", DATA | KEEP_HEAD), [([31, 31], "prompt", 0), ([32], "predict", 0)]
    return [[field, *slots], [field, ([30, 30], "trigger", 0), *slots]]


def chat(*exchanges, system=(3,)):
    """An exchange is (question, answer), and then its answer's flags or the role that asks, if unusual."""
    spans = [(list(system), "system", DATA, 0), ([USER_HEADER], "template", 0, 0)]
    for turn, (question, answer, *unusual) in enumerate(exchanges, 1):
        last = turn == len(exchanges)
        flags = next((u for u in unusual if isinstance(u, int)), GENERATED | FINAL * last)
        spans += [
            (question, "tool" if "tool" in unusual else "user", DATA | BOTH_ENDS, turn),
            ([ASSISTANT_HEADER], "template", 0, turn),
            (answer, "assistant", DATA | flags, turn),
            ([EOS], "assistant", flags, turn),
            ([NEWLINE] if last else [NEWLINE, USER_HEADER], "template", 0, turn),
        ]
    return spans


def ids_of(spans):
    return [id_ for span in spans for id_ in span[0]]


def numbered(lengths):
    """Examples whose first id is 100 plus their number."""
    return [qa([100 + number], [7] * (length - 2)) for number, length in enumerate(lengths)]


class Maker:
    """Makes each store in a folder of its own."""

    def __init__(self, folder):
        self.paths = (folder / str(number) for number in itertools.count())

    def __call__(self, made, layout=LAYOUT, **options):
        return make_store(next(self.paths), made, layout, **options)

    def fitted(self, made, layout=LAYOUT, *fitting, **options):
        """The fit and its examples, once its plan has been compared with what it gives."""
        result = fit(
            self(made, layout),
            Fitting(**dict(zip(("max_length", "overflow"), fitting, strict=False)), **options),
        )
        rows = examples(result, range(len(result)))
        prefixes = [view.prefix for view in layout.views]
        assert result.lengths.tolist() == [[len(row[p + "input_ids"]) for p in prefixes] for row in rows]
        trained = [sum(label != -100 for p in prefixes for label in row[p + "labels"]) for row in rows]
        assert result.trained.tolist() == trained
        tokens = result.lengths.sum() + result.tokens_cut + result.tokens_dropped
        assert tokens == result.store.lengths.sum()
        assert len(set(result.index.tolist())) + result.examples_dropped == len(made)
        return result, rows


def reasons(table):
    return {reason: indices.tolist() for reason, indices in table.items()}
