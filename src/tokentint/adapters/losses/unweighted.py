"""For trainers whose loss has no place for weights. They must not train as if there were none."""

from tokentint.errors import SettingError
from tokentint.plan import Pool
from tokentint.wording import option


def cannot_weight(why: str, way_out: str) -> SettingError:
    return SettingError(f"The batches have loss weights, and {why}.\n{way_out}", code="cannot_weight")


def refuse_weights(pool: Pool, trainer: str) -> None:
    if pool.is_weighted:
        raise cannot_weight(
            f"{trainer} would ignore them",
            f"Leave out {option('loss_weights')} and each source's loss_weight, and give messages only the "
            f"weights 0 and 1, as {option('transform')} can. Or apply them in a loop of your own.",
        )
