"""Train a small model with Optax, and save it with Orbax: python orbax_saves.py DIRECTORY

`tests/client/verify/orbax_saves.tar.gz` is an archive of what this writes.
"""

import os
import sys
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx


def loss(params, batch):
    return jnp.square(batch @ params["dense"]["kernel"] + params["dense"]["bias"] - 1).mean()


def with_manager(directory, optimizer, dtype=jnp.float32, **storage):
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    kernel = jax.device_put(jax.random.normal(jax.random.key(0), (64, 12), dtype), by_rows)
    params = {"dense": {"kernel": kernel, "bias": jnp.zeros(12, dtype)}}
    moments = optimizer.init(params)
    handlers = ocp.PyTreeCheckpointHandler(**storage)
    with ocp.CheckpointManager(directory, item_handlers=handlers) as manager:
        for step in range(1, 81):
            batch = jax.random.normal(jax.random.key(step), (4, 64), dtype)
            updates, moments = optimizer.update(jax.grad(loss)(params, batch), moments, params)
            params = optax.apply_updates(params, updates)
            if step % 40 == 0:
                state = {"params": params, "opt_state": moments, "step": step}
                manager.save(step, args=ocp.args.PyTreeSave(state))
    return state


def main(root):
    state = with_manager(root / "adamw", optax.adamw(1e-3))
    with_manager(root / "zarr3", optax.sgd(0.1, 0.9), jnp.bfloat16, use_ocdbt=False, use_zarr3=True)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(root / "nnx" / "step_1", nnx.state(nnx.Linear(4, 4, rngs=nnx.Rngs(0))))
        dense = state["params"]["dense"]
        dense["kernel"] = dense["kernel"].at[40, 3].set(jnp.nan)
        checkpointer.save(root / "damaged" / "nan", state)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
