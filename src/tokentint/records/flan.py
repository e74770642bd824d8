"""The source `flan:`: the 66 subsets of FLAN, by name."""

import difflib
from collections.abc import Iterable

from tokentint.errors import DataError
from tokentint.records.columns import quoted
from tokentint.records.splits import same_split

FLAN_URL = "https://huggingface.co/datasets/Muennighoff/flan/resolve/main"

_SUFFIX = "_10templates"
_SUBSETS = """
aeslc ag_news_subset anli_r1 anli_r2 anli_r3 arc_challenge arc_easy bool_q cb cnn_dailymail cola common_gen
copa coqa cosmos_qa dart definite_pronoun_resolution drop e2e_nlg fix_punct gigaword glue_mrpc glue_qqp
hellaswag imdb_reviews math_dataset mnli_matched mnli_mismatched multi_news multirc natural_questions
openbookqa opinion_abstracts_idebate opinion_abstracts_rotten_tomatoes para_crawl_enes paws_wiki piqa qnli
quac record rte samsum sentiment140 snli squad_v1 squad_v2 sst2 story_cloze stsb trec trivia_qa true_case
web_nlg_en wic wiki_lingua_english_en wmt14_enfr wmt16_translate_csen wmt16_translate_deen
wmt16_translate_fien wmt16_translate_roen wmt16_translate_ruen wmt16_translate_tren wnli word_segment wsc
yelp_polarity_reviews
""".split()  # noqa: SIM905


def flan_subsets(names: str | Iterable[str] | None = None) -> list[str]:
    """The full names of the FLAN subsets in `names`, each once, or of all 66.

    >>> flan_subsets("snli, rte_10templates")
    ['snli_10templates', 'rte_10templates']
    """
    given = names.split(",") if isinstance(names, str) else names or ()
    short = [name.strip().lower().removesuffix(_SUFFIX) for name in given if name.strip()]
    for name in short:
        if name not in _SUBSETS:
            near = [subset for subset in _SUBSETS if name in subset][:6]
            near = near or difflib.get_close_matches(name, _SUBSETS, cutoff=0)
            raise DataError(f"FLAN has no subset {quoted(name)}.\nThe nearest are: {', '.join(near)}.")
    return [name + _SUFFIX for name in dict.fromkeys(short or _SUBSETS)]


def flan_urls(names: str, split: str | None, base: str | None) -> list[str]:
    """The files of some subsets. FLAN's `test` split serves for validation.

    >>> flan_urls("rte", "validation", "https://example.com/flan/")
    ['https://example.com/flan/test/rte_10templates_test.jsonl']
    """
    if split is None or same_split("train", split):
        split = "train"
    elif same_split("test", split) or same_split("validation", split):
        split = "test"
    else:
        raise DataError(f"FLAN has no split {quoted(split)}.\nPass --split train or --split test.")
    return [f"{(base or FLAN_URL).rstrip('/')}/{split}/{name}_{split}.jsonl" for name in flan_subsets(names)]
