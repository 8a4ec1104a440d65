"""The loader that `deepspeed.initialize` makes of `training_data` has no position to save."""

from typing import Any

from deepspeed.runtime.dataloader import DeepSpeedDataLoader

from trainkeep.errors import TrainkeepError


def resumable(loader: Any) -> Any:
    """A stateful loader of the same batches, from which DeepSpeed's draws from now on too."""
    if not isinstance(loader, DeepSpeedDataLoader):
        return loader
    if loader.curriculum_learning_enabled:
        raise TrainkeepError(
            "The engine saves the position of its curriculum itself. Leave its loader out of "
            "trainkeep.start(), and iterate over it in your own loop."
        )
    try:
        from torchdata.stateful_dataloader import StatefulDataLoader
    except ImportError as error:
        raise TrainkeepError("Resuming DeepSpeed's loader needs torchdata: install it.") from error
    stateful = StatefulDataLoader(
        loader.dataset,
        batch_size=loader.batch_size,
        sampler=loader.data_sampler,
        num_workers=loader.num_local_io_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        drop_last=loader.dataloader_drop_last,
    )
    loader.dataloader = stateful
    loader._create_dataloader = lambda: setattr(loader, "data", iter(stateful))
    return stateful
