"""Record what a release offers and writes: python -m tests.compatibility.record FOLDER

FOLDER already has `sources/` and `tokenizer/`. A record is made once, by the release itself, and is never
made again. Run this a second time in litgpt's environment to add its adapter to the interface.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path

import tokentint as tt
from tests.compatibility import cases, interface


def write(path, value):
    with path.open("x", encoding="utf-8") as file:
        json.dump(value, file, separators=(",", ":"))


def describe(modules):
    return {module: interface.describe_module(module, names) for module, names in modules.items()}


def record(release):
    from tokentint.adapters.torch import DataLoader

    write(release / "python.json", describe(interface.CORE | interface.ADAPTERS))
    write(release / "commands.json", interface.describe_commands())
    os.environ["TOKENTINT_CHUNK_BYTES"] = cases.CHUNK_BYTES
    stores = {name: cases.prepare(release, name, release / "stores" / name) for name in cases.STORES}
    write(release / "examples.json", {name: cases.examples_of(store) for name, store in stores.items()})

    checkpoints = {}
    for name, (choose, settings) in cases.LOADERS.items():
        loader, for_torch = tt.Loader(choose(stores), **settings), DataLoader(choose(stores), **settings)
        next(iter(loader)), next(iter(for_torch))
        states = {"state": loader.state_dict(), "torch_state": for_torch.state_dict()}
        loader.load_state_dict(states["state"])
        checkpoints[name] = states | {"batches": cases.following_batches(loader)}
    write(release / "checkpoints.json", checkpoints)


if __name__ == "__main__":
    if importlib.util.find_spec("litgpt"):
        write(Path(sys.argv[1], "litgpt.json"), describe(interface.LITGPT))
    else:
        record(Path(sys.argv[1]))
