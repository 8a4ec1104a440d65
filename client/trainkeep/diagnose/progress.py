"""Reads the lines that trainers print as they go: the step, its loss and its time."""

import math
import re
from dataclasses import dataclass, replace

_MAX_LENGTH = 2000
_NUMBER = r"(?<![\d.])\d{1,40}(?:\.\d{0,20})?(?:e[+-]?\d{1,3})?"
_IS = r"""['"]?\s{0,4}[:= ]\s{0,8}['"]?"""
_SECONDS = r"ms|s|secs?|seconds"
# In `time: 7.9 samples/sec: 0.5` the unit is the next figure's name.
_NO_VALUE = r"(?!\w*[:=] ?\d)"
_ITEMS = r"(?:tok(?:en)?s?|samples|examples|img|images)"

_MAY_TELL = re.compile(r"step|it[er/]|/it|loss|batch|epoch|update|/s|_sec|time|mfu|tflop|tps|wps")
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
# What launchers and loggers put before a message: ranks, times, levels and the logger's name.
_PREFIX = re.compile(
    r"(?:[\s:|>-]|\[(?!step|iter|epoch|train\]|eval|val|test)[^\[\]]{0,80}\]|<std\w{3}>"
    r"|\([^()]{0,80}pid=[^()]{0,80}\)|\d[\d:.,/tz+-]{0,40}|(?:info|debug)\b(?::[\w.]{1,60}:)?"
    r"|[iw]\d{4} |[\w.]{1,60}(?:\.py:\d+\]?| - (?=info))|rank[ =]?\d+)*"
)
_BAR = re.compile(
    r"(?:\d{1,3}%\s?\|[^|]{0,200}\|\s*)?(?<![\d.])(?P<step>\d{1,12})(?:/(?P<total>\d{1,12}|\?)|it) "
    r"\[[\d:]+(?:<[^,\]]{1,20})?(?:, *(?:(?P<pace>[\d.]{1,12}|\?) ?(?P<unit>\w+/\w+))?)?"
)
_STEP_UNITS = re.compile(r"(?:it|steps?|batch(?:es)?|iter|updates?)/s|s/(?:it|step|batch|iter)")
_TRAINING = re.compile(r"train|epoch|\biter|\bsteps?\b|loss")
_LIGHTNING_EPOCH = re.compile(r"\bepoch (\d{1,6}): ")
_EPOCH = re.compile(r"""\bepoch(?:\(train\))?['":= \[]{1,6}(\d{1,6})(?![\d.])""")
_GLOBAL_STEP = re.compile(
    rf"(?<![a-z_])(?:global[_ ]?step|num_updates|current_steps){_IS}(?P<step>\d{{1,12}})"
    r"(?:\.0*)?(?![\d.]*e[+-]\d|\.?\d)(?: ?/ *(?P<total>\d{1,12}))?"
)
_STEP = re.compile(
    r"(?:(?<![\w/.-])(?<!per )(?:train(?:ing)?[_/]|_)?(?:step|iter|iteration|itr)(?:\(train\))?"
    r"""['"]?[\s:=#\[(]{1,12}|(?<![\w"] )(?<![\w"])steps: (?=\d+ loss))"""
    r"(?P<step>\d{1,12})(?![\d%]|\.\d|[a-z])(?: ?(?:/|of) *(?P<total>\d{1,12}))?"
)
# These count steps only beside a loss: `batch 7`, `[ 50/1251]`, and Keras's `7/100 [==>`.
_BATCH = re.compile(
    r"(?:\b(?:batch|update)[ :=#\[]{1,4}|\[ *(?=\d+ ?/ *\d+ ?(?:\([ \d.]+%\))?\](?! ?\[ *\d+/))"
    r"|(?<![\d/])(?=\d+/\d+ [\[━][=>.━ ]{10}))(?P<step>\d{1,12})(?: ?/ *(?P<total>\d{1,12}))?"
)
_LOSS = re.compile(
    r"(?<![a-z_/])(?<!val )(?<!eval )(?<!valid )(?<!validation )(?<!test )(?<!best )(?<!dev )"
    r"(?:(?:train|training|lm|total|avg|mean|step|batch|reduced_train|train/ce)[_/]?)?"
    rf"loss(?:[_/](?:total|train|all|step)| is)?{_IS}(?:tensor\()?(-?(?:{_NUMBER}|nan\b|inf\b))"
)
_GRAD_NORM = re.compile(
    rf"(?<![a-z_])(?:(?:total|train)_)?(?:grad(?:ient)?[_ -]?|g)norm{_IS}(?:tensor\()?"
    rf"({_NUMBER}|nan\b|inf\b)"
)
_LOSS_SCALE = re.compile(rf"loss[_ ]scale{_IS}({_NUMBER})")
_SKIPPED = re.compile(r"number of skipped iterations: +(\d+) \| number of nan iterations: +(\d+)")
_STEP_TIME = re.compile(
    r"(?:(?<!optimizer[_ ])(?<!optim[_ ])(?<!data[_ ])(?:step|iter|iteration|batch)"
    r"(?:[_ /-]?(?:tim(?:e|ing)|ms)|[_ /-]s\b)|time per iteration"
    r"|\bdt|(?:sec|s|ms|time|seconds)[/_](?:per_)?(?:step|iter)|, seconds)"
    rf"(?:_m?s| in m?s| ?\((?:{_SECONDS})\))?{_IS}(?P<value>{_NUMBER}) ?(?:ms\b)?"
    rf"|(?P<value2>{_NUMBER}) ?(?:{_SECONDS})(?:/| per )(?:it|step|batch){_NO_VALUE}"
    # nanoGPT and llm.c. A bare time in seconds may as well be the time since the start.
    rf"|(?:, time |\| )(?P<value3>{_NUMBER}) ?ms\b"
)
_MILLISECONDS = re.compile(r"(?<![a-z])ms\b|stepms|ms_")
_STEP_RATE = re.compile(
    rf"(?:steps?|it|iters?)(?:/s|/sec|_per_sec(?:ond)?){_IS}({_NUMBER})"
    rf"|({_NUMBER}) ?(?:it|steps?)/s{_NO_VALUE}"
)
_RATE = re.compile(
    rf"(?:(?<!avg){_ITEMS}(?:/s|/sec|[_ ]?per[_ ]?sec(?:ond)?)(?:/gpu|/device)?"
    rf"|tflops|tflop/s/gpu\)|throughput|\b(?:tps|wps|mfu)){_IS}({_NUMBER})"
    rf"|({_NUMBER})k? ?(?:{_ITEMS}/s|tflop){_NO_VALUE}"
)
_OTHER_WORK = re.compile(
    r"eval|(?<![a-z])(?:val(?:id\w*)?|test(?:ing)?|sav(?:e|ed|ing)|load(?:ed|ing)|map)(?![a-z])"
    r"|checkpoint|download|upload|resum|restor|sanity|predict|generating|sampling|tokeniz|warm.?up"
)
_FAILURE = re.compile(r"error\b|exception\b|traceback|timed? ?out\b|overflow")
_SETTINGS = re.compile(r"namespace\(|arguments\(|config\w*[(:=]|train_runtime")
# What may follow a step that has no loss and no time: nothing, or more `name=value`.
_BARE_END = re.compile(
    r"""[\s\].,|:}-]*(?:$|(?:done|completed?|finished)\b|["']?[\w/]+["']?[=:]|lr )"""
)
# What may come before it. A lone quoted key is a line of a printed configuration.
_BEFORE_STEP = re.compile(
    r"""\[?(?:(?:train|training|completed|finished)[\]: ]*)?(?:epoch[ :=]*\d+[\d/]*[ ,|:/]*)?"""
    r"""|\{(?:.*, ?)?["']"""
)


@dataclass(frozen=True)
class Progress:
    """A training step that was done. The loss may be NaN or infinite."""

    step: int
    loss: float | None = None
    step_seconds: float | None = None
    # The number of steps in the run or, where the count starts again with each, in the epoch.
    total: int | None = None
    epoch: int | None = None


@dataclass(frozen=True)
class Figures:
    """What a line says of training, with or without the step."""

    step: int | None
    loss: float | None
    step_seconds: float | None
    total: int | None
    epoch: int | None
    # Tokens, samples or operations a second, in the trainer's own unit.
    rate: float | None
    # A bar's time is a running average.
    from_bar: bool


def read_progress(line: str) -> Progress | None:
    """Return the training step that a line reports, or None if it reports none.

    Transformers gives its training and evaluation bars no name, so only `total` tells them apart.
    Its `{'loss': ...}` has a step only while a bar is on the same line; `read_figures` needs none.
    """
    found = read_figures(line)
    if found is None or found.step is None:
        return None
    return Progress(found.step, found.loss, found.step_seconds, found.total, found.epoch)


def read_figures(line: str) -> Figures | None:
    """Return the figures of training in a line. Of a bar that was redrawn, the last count."""
    parts = line.rstrip().rsplit("\r", 4)[-4:]
    found = [figures for part in parts if (figures := _read(part))]
    if len(found) < 2:
        return found[0] if found else None
    last = next((one for one in reversed(found) if one.step is not None), found[-1])
    loss = next((one.loss for one in reversed(found) if one.loss is not None), None)
    return replace(last, loss=loss)


def read_numerics(line: str, figures: Figures) -> tuple[float | None, float | None]:
    """Return the true loss and gradient norm of a line with these figures, as far as it tells."""
    text = _plain(line.rstrip().rpartition("\r")[2][:_MAX_LENGTH].lower())
    loss, norm = figures.loss, number_in(_GRAD_NORM, text)
    is_norm_finite = norm is None or math.isfinite(norm)
    if number_in(_LOSS_SCALE, text) not in (None, 1) and not is_norm_finite:
        norm, is_norm_finite = None, True  # The scaler skips that update, and lowers its scale.
    # Megatron leaves out a loss that is NaN, and writes 0 if it has skipped all of the updates.
    if (counts := _SKIPPED.search(text)) and (loss is None or (loss == 0 and int(counts[1]))):
        loss = math.nan if int(counts[2]) or not is_norm_finite else None
    # In torchtitan, each rank that is not in a pipeline's last stage adds -1.
    if loss is not None and loss < 0 and loss.is_integer():
        loss = None
    return loss, norm


def _plain(text: str) -> str:
    return _THOUSANDS.sub("", _COLOUR.sub("", text))


def _read(part: str) -> Figures | None:
    text = part[:_MAX_LENGTH].lower()
    if not _MAY_TELL.search(text):
        return None
    text = _plain(text)
    if _SETTINGS.search(text):
        return None
    loss = number_in(_LOSS, text) if "loss" in text else None
    bar = _BAR.search(text) if " [" in text else None
    return _from_bar(bar, text, loss) if bar else _from_message(text, loss)


def _from_bar(bar: re.Match[str], text: str, loss: float | None) -> Figures | None:
    name = _message(text[: bar.start()])
    unit, step = bar["unit"] or "", int(bar["step"])
    counts_steps = _STEP_UNITS.fullmatch(unit) and (_TRAINING.search(name) or not name.strip())
    if not step or _OTHER_WORK.search(name) or not (counts_steps or loss is not None):
        return None
    total = int(bar["total"]) if (bar["total"] or "").isdecimal() else None
    seconds = _step_seconds(text) if _STEP_UNITS.fullmatch(unit) or not unit else None
    epoch = number_in(_EPOCH, name)
    if stated := _GLOBAL_STEP.search(text):
        step = int(stated["step"])
    elif total and (lightning := _LIGHTNING_EPOCH.search(name)):
        step += int(lightning[1]) * total
    return Figures(step, loss, seconds, total, _whole(epoch), None, from_bar=True)


def _from_message(text: str, loss: float | None) -> Figures | None:
    counter = _GLOBAL_STEP.search(text) or _STEP.search(text)
    if counter is None and loss is not None:
        counter = _BATCH.search(text)
    # Beside a training loss, a validation loss or a note of a save changes nothing.
    subject = text[: max(text.find("loss"), counter.end() if counter else 0)]
    if _OTHER_WORK.search(_message(text if loss is None else subject)):
        return None
    if _FAILURE.search(text if loss is None else subject):
        return None
    seconds, rate = _step_seconds(text), number_in(_RATE, text)
    if loss is None and seconds is None and rate is None and not _stands_alone(counter, text):
        return None
    step = int(counter["step"]) if counter else None
    total = int(counter["total"]) if counter and counter["total"] else None
    return Figures(
        step, loss, seconds, total, _whole(number_in(_EPOCH, text)), rate, from_bar=False
    )


def _stands_alone(counter: re.Match[str] | None, text: str) -> bool:
    """Whether a step with no figures is the line's own subject, and not part of a sentence."""
    if counter is None or not _BARE_END.match(text, counter.end()):
        return False
    return bool(_BEFORE_STEP.fullmatch(_message(text[: counter.start()])))


def _message(text: str) -> str:
    return _PREFIX.sub("", text, count=1)


def _step_seconds(text: str) -> float | None:
    if match := _STEP_TIME.search(text):
        value = float(match[match.lastindex or 0])
        return value / 1000 if _MILLISECONDS.search(match[0]) else value
    rate = number_in(_STEP_RATE, text)
    return 1 / rate if rate else None


def number_in(expression: re.Pattern[str], text: str) -> float | None:
    match = expression.search(text)
    return float(match[match.lastindex or 0]) if match else None


def _whole(value: float | None) -> int | None:
    return None if value is None else int(value)
