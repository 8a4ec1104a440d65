"""Recipes: the commands that an operator allows this worker to run."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainkeep.drill.mode import MINIMUM_STEPS
from trainkeep.drill.resume import LOSS_TOLERANCE
from trainkeep.drill.verdict import PARTS
from trainkeep.times import TimeError, parse_duration
from trainkeep_site.core.config import ConfigError, config, config_path

PLACEHOLDERS = ("checkpoint", "scratch", "device", "run", "step", "python")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z_]+)\}")
_NAME = re.compile(r"[\w.@+:=/-]{1,200}")
_SHELL_WORDS = {"|", "||", "&&", ";", "&", ">", ">>", "<", "2>&1"}
# A list of what may pass, not of what may not: nobody can list every name that a secret has.
_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "LD_LIBRARY_PATH"),
    *("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "SLURM_CONF", "TRAINKEEP_NODE"),
    *("CUDA_*", "CUBLAS_*", "NCCL_*", "GLOO_*", "OMP_*", "MKL_*", "ROCR_*", "HIP_*"),
)


@dataclass(frozen=True)
class Recipe:
    name: str
    command: tuple[str, ...]
    directory: str | None
    env: dict[str, str]
    pass_env: tuple[str, ...]
    time_limit: float
    queue_limit: float
    steps: int
    gpus: int
    slurm: bool
    in_place: bool
    loss_tolerance: float
    ignore: tuple[str, ...]

    def arguments(self, values: Mapping[str, str]) -> list[str]:
        """Filled in after splitting, so that no value can become a second argument."""
        return [_fill(word, values) for word in self.command]

    def environment(self, values: Mapping[str, str]) -> dict[str, str]:
        own = {name: _fill(value, values) for name, value in self.env.items()}
        return {**inherited_environment(*self.pass_env), **own}


def inherited_environment(*also: str) -> dict[str, str]:
    """The part of the worker's environment that holds none of the server's secrets."""
    return {
        name: value
        for name, value in os.environ.items()
        if any(fnmatchcase(name, pattern) for pattern in (*_INHERITED, *also))
    }


def load_recipes() -> dict[str, Recipe]:
    """The `[recipes]` table of this worker's configuration. Raises ConfigError if one is wrong."""
    recipes, problems = read_recipes()
    if problems:
        raise ConfigError(" ".join(problems.values()))
    return recipes


def read_recipes() -> tuple[dict[str, Recipe], dict[str, str]]:
    """The recipes that are right, and what is wrong with each of the others, by name."""
    recipes, problems = {}, {}
    for name, table in config().recipes.items():
        try:
            recipes[name] = _parse(name, table if isinstance(table, dict) else {"command": table})
        except (ValueError, TimeError) as error:
            problems[name] = f"In {config_path()}, recipe {name!r}: {error}"
    return recipes, problems


def _parse(name: str, table: dict[str, Any]) -> Recipe:
    known = [field.name for field in fields(Recipe)][1:]
    if unknown := sorted(table.keys() - set(known)):
        raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(known)}.")
    if not _NAME.fullmatch(name):
        raise ValueError("a name is made of letters, digits and . _ - @ + : = /")
    command = _command(table.get("command"))
    slurm = _typed(table, "slurm", bool, Path(command[0]).name == "srun")
    directory = _typed(table, "directory", str, "")
    recipe = Recipe(
        name=name,
        command=command,
        directory=str(config_path().parent.absolute() / directory) if directory else None,
        env={key: str(value) for key, value in _typed(table, "env", dict, {}).items()},
        pass_env=tuple(map(str, _typed(table, "pass_env", list, []))),
        time_limit=parse_duration(str(table.get("time_limit", "30m"))),
        queue_limit=parse_duration(str(table.get("queue_limit", "24h"))),
        steps=_typed(table, "steps", int, MINIMUM_STEPS),
        gpus=_typed(table, "gpus", int, 0 if slurm else 1),
        slurm=slurm,
        in_place=_typed(table, "in_place", bool, False),
        loss_tolerance=_typed(table, "loss_tolerance", float, LOSS_TOLERANCE),
        ignore=tuple(map(str, _typed(table, "ignore", list, []))),
    )
    _check(recipe)
    return recipe


def _check(recipe: Recipe) -> None:
    if not MINIMUM_STEPS <= recipe.steps <= 1000:
        raise ValueError(f"steps must lie between {MINIMUM_STEPS} and 1000.")
    if recipe.gpus < 0 or not min(recipe.loss_tolerance, recipe.time_limit, recipe.queue_limit) > 0:
        raise ValueError("gpus cannot be negative, and limits and tolerance must be above 0.")
    if unknown := set(recipe.ignore) - PARTS.keys():
        raise ValueError(f"cannot ignore {min(unknown)!r}; the parts are {', '.join(PARTS)}.")
    used = _PLACEHOLDER.findall(" ".join([*recipe.command, *recipe.env.values()]))
    if unknown := set(used) - set(PLACEHOLDERS):
        raise ValueError(f"{{{min(unknown)}}} is not one of {', '.join(PLACEHOLDERS)}.")


def _command(given: Any) -> tuple[str, ...]:
    words = shlex.split(given) if isinstance(given, str) else given
    if not words or not isinstance(words, list) or not all(isinstance(w, str) for w in words):
        raise ValueError("command must be a string or a list of strings.")
    if isinstance(given, str) and (used := _SHELL_WORDS.intersection(words)):
        raise ValueError(f"the command runs without a shell, so {min(used)!r} has no meaning.")
    return tuple(words)


def _typed(table: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    value = table.get(key, default)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        names = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
        raise ValueError(
            f"{key} must be {names.get(kind, 'a list' if kind is list else 'a table')}."
        )
    return value


def _fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: {"python": sys.executable, **values}[found[1]], text)
