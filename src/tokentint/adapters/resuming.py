"""Keeping the loader's checkpoint in a trainer's, and checking it before the trainer resumes."""

import copy
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import get_last_checkpoint

from tokentint.adapters.torch import DataLoader
from tokentint.errors import SettingError

_KEY = "tokentint"


def saved_state(checkpoint: Any, args: Any) -> dict[str, Any] | None:
    """Takes `resume_from_checkpoint`. Trainer itself reads the state only after counting the steps."""
    if checkpoint is True:
        checkpoint = get_last_checkpoint(args.output_dir)
    if not checkpoint or not (path := Path(checkpoint, "trainer_state.json")).is_file():
        return None
    return dict(json.loads(path.read_bytes()))


def loader_note(state: dict[str, Any] | None) -> Any:
    """What a `ResumeGuard` noted in that state. None if the batches were not the loader's."""
    return (state or {}).get("stateful_callbacks", {}).get(_KEY)


def drop_loader_note(state: Any) -> None:
    """Trainer copies the note of the checkpoint that it resumed from into its later ones."""
    state.stateful_callbacks.pop(_KEY, None)


class ResumeGuard(transformers.TrainerCallback):
    """Trainer resumes by its step count alone, which means other examples if the data has changed."""

    _saved: dict[str, Any] | None = None
    _at_the_start: Any = None

    def read(self, checkpoint: Any, args: Any) -> None:
        """Takes `resume_from_checkpoint`."""
        self._saved = None if args.ignore_data_skip else loader_note(saved_state(checkpoint, args))

    def watch(self, batches: DataLoader, args: Any) -> None:
        """Refuse batches that do not go on from the checkpoint. An old one also restores how it truncated."""
        self._loader = batches.loader
        self._rows = batches.global_batch_size * args.gradient_accumulation_steps
        if self._saved is None:
            return
        place = {"global_batch_size": batches.global_batch_size, "epoch": 0, "step": 0}
        try:
            batches.load_state_dict({"loader": self._saved["loader"]} | place)
            if self._saved["rows_in_update"] != self._rows:
                raise SettingError(
                    f"The checkpoint's updates had {self._saved['rows_in_update']} rows, and these have "
                    f"{self._rows}.\nKeep the product of batch size, ranks and accumulation steps.",
                    code="checkpoint_for_other_batch_size",
                )
        except SettingError as error:
            raise error.within(after="\nTo go on regardless, set ignore_data_skip=True.") from None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._at_the_start = copy.copy(self._loader)

    def note_in(self, state: Any) -> None:
        """Not before the first checkpoint: it reads all ids, which a remote store would have to download."""
        if self._at_the_start is not None:
            noted = {"loader": self._at_the_start.state_dict(), "rows_in_update": self._rows}
            state.stateful_callbacks[_KEY] = noted
