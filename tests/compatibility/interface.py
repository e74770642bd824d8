"""The public interface as plain data: names, arguments and flags, with their defaults."""

import dataclasses
import importlib
import inspect

import click

import tokentint as tt
from tokentint.cli.app import app

ADAPTERS = {
    "tokentint.adapters": ["Export", "export"],
    "tokentint.adapters.lightning": ["DataModule"],
    "tokentint.adapters.packing_check": ["PackingCheck", "check_packing"],
    "tokentint.adapters.torch": ["DataLoader", "Dataset"],
    "tokentint.adapters.transformers": ["Seq2SeqTrainer", "Trainer"],
    "tokentint.adapters.trl": ["DPOTrainer", "SFTTrainer"],
}
LITGPT = {"tokentint.adapters.litgpt": ["DataModule", "FLAN"]}
CORE = {
    "tokentint": list(tt.__all__),
    # Not in `__all__`, but programs catch the errors and filter the warning.
    "tokentint.errors": ["DataError", "RecipeError", "SettingError", "StoreError", "TokenizerError"],
    "tokentint.preparation": ["PreparationWarning"],
}


def arguments_of(function):
    """Each argument's name, kind and default. One that is required has the default "required"."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
        for each in parameters
    ]


def describe_module(module, names):
    """The arguments of each function and class, and of the methods that tokentint itself defines."""
    described = {}
    for name in names:
        thing = getattr(importlib.import_module(module), name)
        described[name] = arguments_of(thing)
        if not inspect.isclass(thing):
            continue
        if dataclasses.is_dataclass(thing):
            described |= {f"{name}.{field.name}": [] for field in dataclasses.fields(thing)}
        for base in thing.__mro__:
            if base.__module__.startswith("tokentint"):
                for member, value in vars(base).items():
                    described[f"{name}.{member}"] = arguments_of(value) if inspect.isfunction(value) else []
    return {name: arguments for name, arguments in described.items() if "._" not in name}


def describe_commands():
    """For each command, what each flag and argument takes."""
    return {
        name: {
            flag: {
                "is_switch": getattr(parameter, "is_flag", False),
                "repeats": parameter.multiple or parameter.nargs == -1,
                "required": parameter.required,
                "default": parameter.to_info_dict()["default"] or None,
                "choices": list(parameter.type.choices) if isinstance(parameter.type, click.Choice) else [],
            }
            for parameter in command.params
            for flag in parameter.opts
        }
        for name, command in app.commands.items()
    }
