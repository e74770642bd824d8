"""What a checkpoint of DPO cannot give back to the run that resumes from it."""

from typing import Any

from tokentint.adapters.resuming import loader_note, saved_state
from tokentint.errors import SettingError
from tokentint.wording import warn


def check_resuming(checkpoint: Any, args: Any, packs: bool) -> None:
    """Takes `resume_from_checkpoint`."""
    if (state := saved_state(checkpoint, args)) is None:
        return
    was_packed = loader_note(state) is not None
    if was_packed != packs and not args.ignore_data_skip:
        raise SettingError(
            f"The checkpoint was trained {'with' if was_packed else 'without'} pack, so its steps stand for "
            f"other pairs than this run's.\n{'Pass pack=True' if was_packed else 'Leave out pack'}. "
            "To go on regardless, set ignore_data_skip=True.",
            code="checkpoint_for_other_order",
        )
    if args.sync_ref_model and state["global_step"] >= args.ref_model_sync_steps:
        warn(
            "sync_ref_model had updated the reference, and TRL keeps no reference in a checkpoint. This run "
            "goes on with the one that the trainer has now, so its losses may differ from an unbroken run's.",
            stacklevel=3,
        )
