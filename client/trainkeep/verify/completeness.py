"""Files that a checkpoint's other files imply, in each framework's layout."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, product
from operator import itemgetter

from trainkeep.formats import deepspeed, megatron, orbax
from trainkeep.formats.dcp_metadata import METADATA_NAME
from trainkeep.formats.detect import holds_data
from trainkeep.verify.file_result import FileResult
from trainkeep.verify.report import Finding, error, note

_MOST_NAMED = 64  # Absent files of one series; a damaged header may imply billions.
_MAX_RANKS = 1 << 17
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.\w+)")
_RANK_FILE = re.compile(r"(.*(?:rank|rng_state|random_states)[-_]?|consolidated\.)(\d{1,6})(\D*)")
_ZERO_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_?mp_rank_(\d+)_optim_states\.pt")
_DEEPSPEED_MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_DEEPSPEED_EXPERT = re.compile(r"layer_(\d{1,4})_expert_(\d{1,5})_mp_rank_00_model_states\.pt")
_MEGATRON_RANK = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?/model_(optim_)?rng\.pt")
_WHOLE_MODEL = r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?"
TRAINERS_NAME = re.compile(r"checkpoint-\d+")
NOT_WEIGHTS = re.compile(
    r"optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args|custom_checkpoint"
    r"|dl_state_dict"
)


@dataclass
class Directory:
    path: str
    scans: dict[str, FileResult]  # Paths here are relative to the directory, at any depth.
    present: set[str]  # These include files that are there but were not registered.
    name: str = ""

    def place(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def matching(self, pattern: str | re.Pattern[str]) -> list[re.Match[str]]:
        return sorted(
            filter(None, map(re.compile(pattern).fullmatch, self.scans)), key=itemgetter(0)
        )

    def has(self, pattern: str) -> bool:
        return any(map(re.compile(pattern).fullmatch, self.present))

    def setting(self, key: str) -> int:
        values = [scan.facts.settings.get(key) for scan in self.scans.values()]
        return min(_MAX_RANKS, max((v for v in values if isinstance(v, int)), default=0))

    def require(self, names: Iterable[str], code: str, message: str) -> Iterator[Finding]:
        absent = (name for name in names if name not in self.present)
        for name in islice(absent, _MOST_NAMED):
            yield error(code, self.place(name), message)

    @property
    def lacks_trainer_state(self) -> bool:
        """Trainer writes its arguments with the weights, and its state last."""
        return "training_args.bin" in self.present and "trainer_state.json" not in self.present

    @property
    def has_weights(self) -> bool:
        return any(holds_data(name) and not NOT_WEIGHTS.match(name) for name in self.present)


def directories(scans: Sequence[FileResult], present: set[str], top: str = "") -> list[Directory]:
    """`top` is the name of the directory in which the paths begin."""
    found: dict[str, Directory] = {}
    by_path = {scan.path: scan for scan in scans}
    for path in present:
        parts = path.split("/")
        for depth in range(len(parts)):
            parent, name = "/".join(parts[:depth]), "/".join(parts[depth:])
            own_name = parts[depth - 1] if depth else top
            directory = found.setdefault(parent, Directory(parent, {}, set(), own_name))
            directory.present.add(name)
            if path in by_path:
                directory.scans[name] = by_path[path]
    return [found[path] for path in sorted(found)]


def judge_completeness(directory: Directory) -> Iterator[Finding]:
    checks = (
        _indexes, _shard_series, _dcp, _hugging_face, _deepspeed, _megatron_commit, _megatron_ranks,
        _orbax, _ranks, _universal,
    )  # fmt: skip
    for check in checks:
        yield from check(directory)


def _indexes(directory: Directory) -> Iterator[Finding]:
    for name, index in directory.scans.items():
        if "/" in name or index.facts.index is None:
            continue
        shards: dict[str, set[str]] = defaultdict(set)
        for tensor, shard in index.facts.index.items():
            shards[posixpath.normpath(shard)].add(tensor)
        if not shards.keys() & directory.present and directory.has_weights:
            message = "None of its shards is here; the weights are in other files."
            if not any(shard.startswith(("/", "..")) for shard in shards):
                yield note("unused_index", index.path, message)
                continue
        yield from directory.require(sorted(shards), "missing_shard", f"{name} names it.")
        series = {(match[1], match[3]) for match in map(_SHARD.fullmatch, shards) if match}
        siblings = {m[0] for m in directory.matching(_SHARD) if (m[1], m[3]) in series}
        for shard in sorted(shards.keys() | siblings):
            scan, listed = directory.scans.get(shard), shards[shard]
            if scan and scan.digest and not scan.is_damaged and scan.format != "bytes":
                held = {tensor.name for tensor in scan.tensors}
                for tensor in sorted(listed - held):
                    yield error("missing_tensor", scan.path, f"{name} says it is here.", tensor)
                for tensor in sorted(held - index.facts.index.keys()):
                    if tensor.rpartition(".")[0] not in listed:  # A part of a tensor subclass.
                        message = f"It is in {shard}, but the index does not list it."
                        yield error("missing_index_entry", index.path, message, tensor)


def _shard_series(directory: Directory) -> Iterator[Finding]:
    series = {(m[1], len(m[2]), m[3], int(m[4][:9])) for m in directory.matching(_SHARD)}
    for prefix, width, suffix, total in sorted(series):
        if "/" in prefix or not holds_data(suffix) or prefix.startswith("shard-"):
            continue
        names = (f"{prefix}{number:0{width}}{suffix}" for number in range(total + 1))
        first = next(names)
        indexes = [s.facts.index for s in directory.scans.values() if s.facts.index is not None]
        if any(shard.endswith(suffix) for index in indexes for shard in index.values()):
            continue  # The index is the authority.
        if directory.has(rf"{re.escape(prefix[:-1])}\.[^/]*index[^/]*json"):
            continue  # Left from an earlier save; or the index is damaged, and that is reported.
        if first in directory.present:
            names = islice(names, max(0, total - 1))  # type: ignore[assignment]
        yield from directory.require(names, "missing_shard", f"It is one of {total} shards.")
        whole = prefix[:-1] + suffix[suffix.index(".") :]
        is_transformers = prefix in ("model-", "pytorch_model-", "diffusion_pytorch_model-")
        if is_transformers and whole not in directory.present:
            message = "The shards cannot be loaded without their index."
            yield error("missing_index", directory.place(f"{whole}.index.json"), message)


def _dcp(directory: Directory) -> Iterator[Finding]:
    for match in directory.matching(METADATA_NAME):
        needs = directory.scans[match[0]].facts.needs
        yield from directory.require(needs, "missing_shard", f"{match[0]} refers to it.")
    if ".metadata" in directory.present:
        return
    ranks = {int(match[1]) for match in directory.matching(r"__(\d{1,5})_\d+\.distcp")}
    if directory.has(r"__\d+\.metadata"):
        ranks |= {int(match[1]) for match in directory.matching(r"__(\d{1,5})\.metadata")}
        names = (f"__{rank}.metadata" for rank in range(max(ranks, default=-1) + 1))
        yield from directory.require(names, "missing_metadata", "The rank did not commit its save.")
    elif directory.matching(r"[^/]*\.distcp"):
        message = "The ranks wrote data, but the save was not committed."
        yield error("missing_metadata", directory.place(".metadata"), message)


def _hugging_face(directory: Directory) -> Iterator[Finding]:
    """Transformers, its Trainer, PEFT and Accelerate."""
    scans = directory.scans
    is_accelerate = bool(directory.matching(r"random_states_\d+\.pkl|scheduler\.bin"))
    is_trainer = "trainer_state.json" in scans or {"training_args.bin", "scheduler.pt"} <= set(
        scans
    )
    is_model = "config.json" in scans and "model_type" in scans["config.json"].facts.settings
    has_optimizer = directory.has(r".*optim.*") or any(
        "optimizer" in scan.facts.parts for scan in scans.values()
    )

    if "adapter_config.json" in scans and not directory.has(r"adapter_model\.\w+|.*adapter\.bin"):
        message = "adapter_config.json is here, but the adapter's weights are not."
        yield error("missing_weights", directory.place("adapter_model.safetensors"), message)
    elif (is_trainer or is_accelerate or (is_model and not directory.path)) and not (
        directory.has_weights or directory.has(r"[^/]*\.index\.json")
    ):
        message = "The files that go with a model are here, but its weights are not."
        yield error("missing_weights", directory.place("model.safetensors"), message)
    if directory.matching(r"adapter_model\.(safetensors|bin)"):
        names = ["adapter_config.json"]
        yield from directory.require(names, "missing_file", "The adapter cannot load without it.")

    if "generation_config.json" in scans and directory.has(_WHOLE_MODEL):
        names = ["config.json"]
        yield from directory.require(names, "missing_file", "The model cannot load without it.")

    # A model-only save writes none of these, and any other writes them all.
    implying = directory.matching(r"scheduler\.(pt|bin)|rng_state(_\d+)?\.pth|optimizer_\d+\.bin")
    has_schedule = "scheduler.pt" in scans and bool(scans["scheduler.pt"].facts.scheduler_steps)
    if implying and (is_trainer or is_accelerate or has_schedule) and not has_optimizer:
        name = "optimizer.bin" if is_accelerate and not is_trainer else "optimizer.pt"
        message = f"{implying[-1][0]} is here, so this was not a model-only save."
        yield error("missing_optimizer", directory.place(name), message)
    if is_trainer and "optimizer.pt" in scans:
        names = ["scheduler.pt"]
        message = "Trainer restores optimizer.pt only together with it."
        yield from directory.require(names, "missing_scheduler", message)
    # `save_model` also writes training_args.bin and no state, but not under this name.
    is_cut_off = directory.lacks_trainer_state and TRAINERS_NAME.fullmatch(directory.name)
    if is_trainer or is_cut_off:
        names = ["trainer_state.json"]
        yield from directory.require(names, "missing_file", "Trainer cannot resume without it.")


def _deepspeed(directory: Directory) -> Iterator[Finding]:
    models, optimizers = directory.matching(_DEEPSPEED_MODEL), directory.matching(_ZERO_OPTIMIZER)
    if not models and not optimizers:
        return
    seen = [(int(m[1] or 0), int(m[2])) for m in models] + [
        (int(m[2]), int(m[3])) for m in optimizers
    ]
    data_ranks = range(max(directory.setting("data_parallel"), *(d + 1 for d, _ in seen)))
    model_ranks = range(max(directory.setting("model_parallel"), *(m + 1 for _, m in seen)))
    stage = directory.setting("zero_stage")

    def each_rank(pattern: str, ranks: range) -> Iterator[str]:
        return (pattern.format(d=d, m=m) for d in ranks for m in model_ranks)

    message = f"It is one rank's part of a save by {len(data_ranks) * len(model_ranks)} ranks."
    if stage == 3 or any(match[1] for match in models):
        names = each_rank("zero_pp_rank_{d}_mp_rank_{m:02}_model_states.pt", data_ranks)
    else:
        names = each_rank("mp_rank_{m:02}_model_states.pt", range(1))
    yield from directory.require(names, "missing_rank", message)
    if optimizers or (stage and not _is_universal(directory)):
        prefix = optimizers[0][1] or "" if optimizers else ""
        joint = "" if optimizers and "_mp_rank" not in optimizers[0][0] else "_"  # Old releases.
        pattern = f"{prefix}zero_pp_rank_{{d}}{joint}mp_rank_{{m:02}}_optim_states.pt"
        yield from directory.require(each_rank(pattern, data_ranks), "missing_rank", message)
    if len(model_ranks) == 1:  # Otherwise the experts may be shared out among those ranks.
        yield from _experts(directory)


def _is_universal(directory: Directory) -> bool:
    return directory.has(r"zero/[^/]+/(fp32|exp_avg)\.pt")


def _universal(directory: Directory) -> Iterator[Finding]:
    if not _is_universal(directory):
        return
    names = [deepspeed.UNIVERSAL_OPTIMIZER]
    if not directory.has(_DEEPSPEED_MODEL.pattern):
        names.append("mp_rank_00_model_states.pt")
    for match in directory.matching(deepspeed.UNIVERSAL_STATE):
        # A frozen parameter has only its value.
        states = ("fp32", "exp_avg", "exp_avg_sq") if "exp_avg" in match[2] else ("fp32",)
        names += [f"zero/{match[1]}/{state}.pt" for state in states]
    message = "DeepSpeed's universal format needs it beside the other files."
    yield from directory.require(dict.fromkeys(names), "missing_shard", message)


def _experts(directory: Directory) -> Iterator[Finding]:
    """Layers of experts count from 0, as do the experts of each. Layers may differ in size."""
    last: dict[int, int] = defaultdict(int)
    for match in directory.matching(_DEEPSPEED_EXPERT):
        last[int(match[1])] = max(last[int(match[1])], int(match[2]))
    names = (
        f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt"
        for layer in range(max(last, default=-1) + 1)
        for expert in range(last[layer] + 1)
    )
    yield from directory.require(names, "missing_shard", "Experts numbered after it are here.")


def _megatron_commit(directory: Directory) -> Iterator[Finding]:
    own = {name: scan.facts.settings for name, scan in directory.scans.items() if "/" not in name}
    is_megatrons = any("megatron" in settings for settings in own.values())
    # It writes this file first, some time before the first shard.
    has_begun = megatron.COMMON_FILE in own and (is_megatrons or directory.name.startswith("iter_"))
    if has_begun or (".metadata" in own and is_megatrons):
        message = "Megatron writes it last, and cannot load the checkpoint without it."
        yield from directory.require([megatron.COMMIT_FILE], "missing_metadata", message)


def _megatron_ranks(directory: Directory) -> Iterator[Finding]:
    ranks = directory.matching(_MEGATRON_RANK)
    if not ranks:
        return
    axes = [sorted({int(m[axis]) for m in ranks if m[axis]}) for axis in (1, 2, 3)]
    declared = [directory.setting("tensor_parallel"), directory.setting("pipeline_parallel"), 0]
    sizes = [
        min(1000, max(size, seen[-1] + 1))
        for size, seen in zip(declared, axes, strict=True)
        if seen
    ]
    files = [ranks[0][0].partition("/")[2]]
    if directory.has(r"mp_rank_[\d_]+/distrib_optim\.pt"):
        files.append("distrib_optim.pt")
    names = (
        f"mp_rank_{first:02}{''.join(f'_{other:03}' for other in others)}/{file}"
        for first, *others in product(*map(range, sizes))
        for file in files
    )
    message = f"It is one rank's part of a {' x '.join(map(str, sizes))} parallel layout."
    yield from directory.require(names, "missing_rank", message)


def _orbax(directory: Directory) -> Iterator[Finding]:
    save, tree = directory.scans.get(orbax.SAVE_FILE), directory.scans.get(orbax.TREE_FILE)
    is_uncommitted = (
        save is not None
        and save.facts.settings.get("orbax_committed") == 0
        and orbax.COMMIT_FILE not in directory.present
    )
    if is_uncommitted or orbax.UNFINISHED_NAME.search(directory.name):
        message = "Orbax began this save, and did not commit it."
        yield error("missing_metadata", directory.place(orbax.COMMIT_FILE), message)
    for item in save.facts.needs if save else ():
        if not directory.has(re.escape(item) + "/.*"):
            yield error(
                "missing_file", directory.place(item), f"{orbax.SAVE_FILE} lists this item."
            )
    if tree:
        message = "The arrays cannot be found without it."
        yield from directory.require(tree.facts.needs, "missing_index", message)
        if tree.facts.needs and not directory.has(orbax.DATA_FILE.pattern):
            yield error("missing_shard", directory.place("d"), "None of the arrays' data is here.")
    elif directory.has(r"_sharding|array_metadatas/.*") and "checkpoint" not in directory.present:
        message = "It names the arrays."  # Early releases did so in a file called `checkpoint`.
        yield from directory.require([orbax.TREE_FILE], "missing_metadata", message)


def _ranks(directory: Directory) -> Iterator[Finding]:
    """Files numbered by rank, under any name, must have no gap."""
    series: dict[tuple[str, str], list[str]] = defaultdict(list)
    for match in directory.matching(_RANK_FILE):
        if holds_data(match[0]) and "mp_rank" not in match[0] and "/" not in match[1]:
            series[match[1], match[3]].append(match[2])
    for (prefix, suffix), numbers in series.items():
        ranks = sorted(map(int, numbers))
        gaps = {after - before for before, after in pairwise(ranks)}
        if len(ranks) > 2 and len(gaps) == 1 and gaps != {1}:
            continue  # One writer for each node or each replica.
        if ranks[0] and re.search(r"lora|low.?rank", prefix.lower()):
            continue  # The rank of an adapter, not of a process.
        world = 0
        if named := re.search(r"world_size_(\d{1,5})", prefix):
            world = int(named[1])
        elif prefix == "rng_state_":
            world = max(2, directory.setting("processes"))
        elif len(ranks) > 1:
            declared = directory.scans[prefix + numbers[0] + suffix].facts.settings.get(
                "world_size"
            )
            world = min(declared, _MAX_RANKS) if isinstance(declared, int) else 0
        # A node's own disk may begin at any rank, but not at 1 unless that is its only one.
        from_zero = world or prefix == "random_states_" or ranks[:2] == [1, 2]
        first = 0 if from_zero else ranks[0]
        width = min(map(len, numbers))
        names = (f"{prefix}{r:0{width}}{suffix}" for r in range(first, max(world, ranks[-1] + 1)))
        yield from directory.require(names, "missing_rank", "Other ranks saved such a file.")
