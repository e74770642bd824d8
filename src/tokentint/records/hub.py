"""Data sets on the Hugging Face Hub, through its client, and so with its token, cache and offline mode."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

from tokentint.errors import DataError
from tokentint.records.chunk import digest_of
from tokentint.records.columns import quoted
from tokentint.records.download import Interrupted, download_folder, hub_endpoint, with_retries
from tokentint.records.options import Progress, ReadOptions
from tokentint.records.splits import choose_files, data_suffix


def hub_files(repo: str, options: ReadOptions, progress: Progress | None) -> tuple[dict[str, str], list[str]]:
    """The local path of each file of the chosen configuration and split, by display name, and warnings."""
    listing, warnings = _listing(repo, options)
    if f"{repo.rpartition('/')[2]}.py" in listing["files"] and not any(map(data_suffix, listing["files"])):
        raise DataError(
            f"{repo} is built by a script, which is never run.\n"
            "Try --revision refs/convert/parquet, where the hub keeps a converted copy."
        )
    names, more = choose_files(listing["files"], listing["card"], options, repo)
    fetch = functools.partial(_fetch, repo, listing["commit"], options, progress)
    paths = {
        f"{repo}/{name}": with_retries(functools.partial(fetch, name), f"{repo}/{name}") for name in names
    }
    return paths, warnings + more


def _listing(repo: str, options: ReadOptions) -> tuple[dict[str, Any], list[str]]:
    """The revision's commit, files and card. The last answer is kept, for when the hub cannot be asked."""
    from huggingface_hub import HfApi, constants

    def ask() -> Any:
        with _explained(repo, options):
            return HfApi(endpoint=hub_endpoint()).dataset_info(repo, revision=options.revision, timeout=30)

    kept = download_folder(options) / ".hub" / f"{digest_of(hub_endpoint(), repo, options.revision)}.json"
    try:
        earlier = json.loads(kept.read_bytes())
    except (OSError, ValueError):
        earlier = None
    if earlier and constants.HF_HUB_OFFLINE:
        return earlier, []
    try:
        info = (
            ask() if earlier else with_retries(ask, f"{repo} (not a local file, so taken as a hub data set)")
        )
    except Interrupted:
        return earlier, [f"{repo}: the hub cannot be reached, so the copy from an earlier run was used."]
    card = {"configs": info.card_data.to_dict().get("configs")} if info.card_data else None
    listing = {"commit": info.sha, "files": [file.rfilename for file in info.siblings or ()], "card": card}
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        partial = kept.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(listing))
        partial.replace(kept)
    return listing, []


def _fetch(repo: str, commit: str, options: ReadOptions, progress: Progress | None, name: str) -> str:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg, unused-ignore]
        """Passes the client's progress on, and draws nothing."""

        def __init__(self, *_: Any, total: int | None = None, initial: int = 0, **__: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if progress:
                progress(name.rpartition("/")[2], int(self.n), self.total and int(self.total))

    with _explained(repo, options):
        return hf_hub_download(
            repo,
            name,
            repo_type="dataset",
            revision=commit,
            cache_dir=download_folder(options) if options.download_dir else None,
            endpoint=hub_endpoint(),
            tqdm_class=Bar,
        )


@contextlib.contextmanager
def _explained(repo: str, options: ReadOptions) -> Iterator[None]:
    """Turn the client's errors into ours, or into `Interrupted` where another try may work."""
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError:
        raise DataError(
            f"{repo} is gated.\nAccept its terms at {hub_endpoint()}/datasets/{repo}, then set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise DataError(f"{repo} has no revision {quoted(options.revision)}.\nCheck --revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise DataError(
            f"{repo} is neither a local file nor a data set on the hub.\n"
            "Check the name. For a private data set, set HF_TOKEN."
        ) from None
    except Exception as error:
        # The client lets through the errors of whichever HTTP library its release uses.
        if constants.HF_HUB_OFFLINE:
            raise DataError(
                f"{repo} is neither a local file nor a data set that has been downloaded, and HF_HUB_OFFLINE "
                "is set.\nCheck the name, or unset it."
            ) from None
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status and 400 <= status < 500 and status not in (408, 429):
            raise DataError(
                f"{repo} is not a local file, and the hub answered {status}.\nCheck the name and HF_TOKEN."
            ) from None
        raise Interrupted(f"the hub answered {status}" if status else quoted(error, 200)) from None
