"""The source `flan:`: the 66 subsets of FLAN, by name."""

import difflib
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from tokentint.config.preparing import ReadSettings
from tokentint.core.progress import Progress
from tokentint.errors import DataError
from tokentint.sources.explaining import listed, no_such, quoted, source_error
from tokentint.sources.find.local_files import LocalFiles
from tokentint.sources.splits import same_split

FLAN_URL = "https://huggingface.co/datasets/Muennighoff/flan/resolve/main"

_SPLITS = ("train", "validation", "test")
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
            predicate = f"has no subset {quoted(name)}.\nThe nearest are: {', '.join(near)}."
            raise source_error("unknown_subset", "FLAN", predicate, name=name, choices=list(_SUBSETS))
    return [name + _SUFFIX for name in dict.fromkeys(short or _SUBSETS)]


def flan_files(
    names: str, options: ReadSettings, progress: Progress | None, locate: Callable[..., LocalFiles]
) -> LocalFiles:
    """The files of some subsets. `locate` finds each where the base is a folder rather than a web server."""
    # Imported here because every run imports this module, and urllib is slow to import.
    from tokentint.sources.find.copies import download_folder, target_for
    from tokentint.sources.find.download import Downloader, hub_endpoint
    from tokentint.sources.find.peeking import fetch_enough

    split = next((name for name in _SPLITS if same_split(name, options.split or "train")), None)
    if split is None:
        raise no_such("split", "split", "FLAN", options.split, _SPLITS)
    base = (options.url or FLAN_URL).rstrip("/")
    if base == FLAN_URL:
        base = hub_endpoint() + FLAN_URL.removeprefix("https://huggingface.co")
    is_http = bool(re.match("(?i)https?://", base))
    downloader = Downloader(progress)
    replaced: dict[str, str] = {}

    def url_of(name: str) -> str:
        return f"{base}/{name.removesuffix('.jsonl').rpartition('_')[2]}/{name}"

    def target_of(name: str) -> Path:
        return download_folder(options) / name if options.download_dir else target_for(url_of(name), options)

    def fetch(name: str) -> str:
        test_file = name.replace("_validation.jsonl", "_test.jsonl")
        try:
            if is_http:
                return str(downloader.fetch(url_of(name), target_of(name)))
            return next(iter(locate(url_of(name), options, progress).files.values()))
        except DataError as error:
            is_absent = error.code == "source_not_found" or error.fields.get("status") == 404
            if name == test_file or not is_absent:
                raise
        replaced[name] = test_file
        return fetch(test_file)

    wanted = [f"{subset}_{split}.jsonl" for subset in flan_subsets(names)]
    paths = fetch_enough(wanted, fetch, lambda name: not is_http or target_of(name).exists(), options)
    warnings = downloader.warnings
    if replaced:
        subsets = listed(name.partition(_SUFFIX)[0] for name in replaced)
        warnings.append(f"FLAN has no validation file for {subsets}, so the test file was read in its place.")
    files = {replaced.get(name, name): path for name, path in paths.items()}
    return LocalFiles(files, warnings, has_splits=True)
