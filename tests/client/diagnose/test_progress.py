"""The lines are made up, in each trainer's wording."""

import math

import pytest

from trainkeep.diagnose.progress import read_figures, read_progress

MEGATRON = (
    " [2025-01-09 01:10:00] iteration      700/   90000 | consumed samples:  89600 |"
    " elapsed time per iteration (ms): 1250.0 | learning rate: 8.0E-05 | global batch size:  128 |"
    " lm loss: 2.400000E+00 | loss scale: 8192.0 | number of nan iterations:   0 |"
)
# A line, with its step, loss and seconds.
STEPS = [
    (MEGATRON, 700, 2.4, 1.25),
    (
        "[titan] 2025-03-01 08:00:00,123 - root - INFO - \x1b[31mstep: 20  \x1b[32mloss:  7.5000"
        "  \x1b[33mmemory: 40.1GiB(50.6%)  \x1b[34mtps: 5,800  mfu: 33.10%\x1b[39m",
        20,
        7.5,
        None,
    ),
    (
        "[2025-03-01 08:00:00,1] [INFO] [logging.py:96:log_dist] [Rank 0] step=30, skipped=0,"
        " lr=[0.0001], mom=[(0.9, 0.999)]",
        30,
        None,
        None,
    ),
    (
        "[INFO] [timer.py:260:stop] epoch=0/micro_step=80/global_step=40,"
        " RunningAvgSamplesPerSec=11.5, CurrSamplesPerSec=11.7",
        40,
        None,
        None,
    ),
    ("steps: 50 loss: 1.5000 iter time (s): 0.500 samples/sec: 64.0", 50, 1.5, 0.5),
    (" 12%|█▏        | 60/500 [02:00<14:40,  2.00s/it]", 60, None, 2.0),
    (" 12%|#  | 60/500 [00:15<01:50,  4.00it/s]{'loss': '1.25', 'epoch': '0.1'}", 60, 1.25, 0.25),
    (
        "\r 1%| | 5/500 [00:05<08:15, 1.00it/s]\r 1%| | 6/500 [00:06<08:14, 1.00it/s]\r"
        "   \r{'loss': 0.5, 'learning_rate': 1e-05, 'epoch': 0.01}\n",
        6,
        0.5,
        1.0,
    ),
    ("{'loss': 0.75, 'grad_norm': 1.0, 'epoch': 0.3, 'step': 70}", 70, 0.75, None),
    (
        "Epoch 2:  10%|█ | 10/100 [00:05<00:45,  2.00it/s, v_num=0, train_loss=0.250]",
        210,
        0.25,
        0.5,
    ),
    (
        "Epoch 0: :  10%|█ | 10/100 [00:10<01:30, reduced_train_loss=3.500, global_step=9.000,"
        " train_step_timing in s=1.500]",
        9,
        3.5,
        1.5,
    ),
    (
        "Training epoch 0, iteration 9/99 | lr: 1e-05 | global_batch_size: 8 | global_step: 9 |"
        " reduced_train_loss: 11.5 | train_step_timing in s: 0.75",
        9,
        11.5,
        0.75,
    ),
    ("completed step: 5, seconds: 1.250, TFLOP/s/device: 150.1, loss: 8.125", 5, 8.125, 1.25),
    ("iter 10: loss 2.5000, time 125.00ms, mfu 30.00%", 10, 2.5, 0.125),
    ("step 2000: train loss 1.7500, val loss 1.9000", 2000, 1.75, None),
    ("step:10/5100 train_loss:6.5 train_time:9000ms", 10, 6.5, None),
    ("step   10/19560 | loss 7.5 (+nanz)| norm 1.2 | lr 1e-05 | 500.00 ms |", 10, 7.5, 0.5),
    ("Epoch: [3][ 50/1251]  eta: 0:10:00  loss: 6.5 (6.9)", 50, 6.5, None),
    ("  7/100 [=>..................] - ETA: 5s - loss: 0.5000", 7, 0.5, None),
    ("step 12 loss 2.5", 12, 2.5, None),
    ("step 12 loss -0.5", 12, -0.5, None),
    ("step 1,200 | loss 2.5 | saved a checkpoint", 1200, 2.5, None),
    ("step=12", 12, None, None),
    ("Step 12/100", 12, None, None),
    ("2025-03-01 08:00:00,123 - train - INFO - step 12", 12, None, None),
    ('{"step": 12}', 12, None, None),
    ('{"time": "2025-03-01T08:00:00Z", "step": 12, "loss": 2.5, "step_time": 0.5}', 12, 2.5, 0.5),
    ('{"train/global_step": 12, "train/loss": 2.5, "step_time_ms": 500}', 12, 2.5, 0.5),
]
NOT_STEPS = [
    '    "gradient_accumulation_steps": 2,',
    '    "step": 2,',
    "[INFO|trainer.py:1149] 2025-03-01 08:00:00,000 >>   Total optimization steps = 5",
    "  Gradient Accumulation steps = 4",
    "  train_iters ..................................... 90000",
    "max_steps=1000, save_step=50, warmup-step 10",
    "Namespace(step=5, loss=1, lr=0.1)",
    "Resuming from step 500",
    "  Continuing training from global step 500",
    "saving checkpoint at iteration     500 to /ckpt",
    "step 500: saving the model",
    " validation loss at iteration 3000 | lm loss value: 2.410000E+00 |",
    "step:125/5100 val_loss:4.9 train_time:9000ms",
    "eval step 3/10 loss 2.5",
    "{'eval_loss': 1.5, 'eval_steps_per_second': 3.0, 'step': 10}",
    "{'train_runtime': 60.0, 'train_steps_per_second': 2.0, 'train_loss': 1.5, 'step': 9}",
    "Loading checkpoint shards:  50%|█████     | 1/2 [00:05<00:05,  5.00s/it]",
    "Validation DataLoader 0:  50%|█████     | 5/10 [00:01<00:01,  5.00it/s]",
    "Map (num_proc=8):  40%|████      | 400/1000 [00:01<00:01, 380.00 examples/s]",
    "model.safetensors:  10%|█         | 100M/1.00G [00:02<00:18, 50.0MB/s]",
    "Fetching 4 files:  25%|██▌       | 1/4 [00:02<00:06,  2.00s/it]",
    "  0%|          | 0/500 [00:00<?, ?it/s]",
    "eta 0:10:00, 300 steps left",
    "RuntimeError: the loss at step 12 is too large",
    "slurmstepd: error: *** STEP 4411.0 ON gpu01 CANCELLED AT 2025-03-01T08:00:00 ***",
    "Step 3/10 : RUN pip install torch",
    "monitor: the job is at step 12",
    "",
]
PREFIXES = ["", " 3: ", "[rank3]: ", "[default0]:", "[1,3]<stdout>:", "(Worker pid=90) "]


@pytest.mark.parametrize(("line", "step", "loss", "seconds"), STEPS)
def test_reads_a_step_behind_any_launchers_prefix(line, step, loss, seconds):
    for prefix in PREFIXES:
        found = read_progress(prefix + line)
        assert found, prefix
        assert (found.step, found.loss, found.step_seconds) == (step, loss, seconds)


@pytest.mark.parametrize("line", NOT_STEPS)
def test_settings_and_other_work_are_no_progress(line):
    assert [prefix for prefix in PREFIXES if read_progress(prefix + line)] == []


def test_a_loss_that_is_not_finite_is_kept():
    assert math.isnan(read_progress("step 7 loss nan").loss)
    assert read_progress('{"step": 7, "loss": "inf"}').loss == math.inf


def test_a_loss_with_no_step_is_a_figure_but_no_progress():
    line = "{'loss': 1.5, 'grad_norm': 0.7, 'learning_rate': 1e-05, 'epoch': 0.25}"

    assert read_progress(line) is None
    assert read_figures(line).loss == 1.5


def test_the_total_tells_one_bar_from_another():
    assert read_progress(" 50%|##  | 5/10 [00:01<00:01,  5.00it/s]").total == 10
    assert read_progress(MEGATRON).total == 90000


def test_a_unit_that_names_the_next_figure_is_not_that_of_the_last():
    assert read_figures("steps: 2 loss: 9.5 iter time (s): 8.0 samples/sec: 0.5").rate == 0.5
    assert read_progress("step 2 loss: 9.5 it/s: 4.0").step_seconds == 0.25
    assert read_progress("step 2 loss: 9.5 optimizer_step time: 4.0").step_seconds is None
