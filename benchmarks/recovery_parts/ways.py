"""The batch script of each way."""

from benchmarks.recovery_parts.schedule import RANKS, TIMEOUT

SPARES = 1
LIST_STEPS = "squeue --steps --noheader --format=%i"
RANK = "-m benchmarks.recovery_parts.rank"
_PORT = "export PORT=$((20000 + SLURM_JOB_ID % 50 * 100 + ${SLURM_RESTART_COUNT:-0} % 100))"
# The node that runs the batch script keeps the rendezvous.
_ELASTIC = (
    f"--nnodes {RANKS} --nproc-per-node 1 --max-restarts 1000 --monitor-interval 0.1 "
    "--rdzv-backend c10d --rdzv-id $SLURM_JOB_ID --rdzv-endpoint 127.0.0.1:$PORT "
    "--local-addr 127.0.0.1 --rdzv-conf is_host=$([ $SLURMD_NODENAME = $HEAD ] && echo 1 || echo 0)"
)
_PEER = f"{_PORT} HEAD=$SLURMD_NODENAME TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"


def requeue():
    """torchrun restarts the ranks in place, and Slurm requeues the job if a node is lost."""
    launch = f"torchrun {_ELASTIC} --shutdown-timeout 2 {RANK} requeue"
    return f"""#SBATCH --nodes={RANKS} --requeue
{_PEER}
srun --kill-on-bad-exit bash -c 'exec {launch}' || scontrol requeue $SLURM_JOB_ID"""


def ft_launcher(program):
    """The extra launcher stands by. The job is requeued when too few are left."""
    launch = (
        f"{program} {_ELASTIC} --workers-stop-timeout 2 --term-timeout 2 "
        f"--ft-rank-heartbeat-timeout {TIMEOUT} --ft-initial-rank-heartbeat-timeout 120 "
        f"--ft-workload-check-interval 0.5 --ft-enable-nic-monitor false {RANK} ft_launcher"
    )
    return f"""#SBATCH --nodes={RANKS + SPARES} --requeue --no-kill
{_PEER}
declare -A node_of
for node in $(scontrol show hostnames); do
    srun --nodes=1 --ntasks=1 --nodelist=$node bash -c 'exec {launch}' &
    node_of[$!]=$node
done
for _ in $(seq {SPARES + 1}); do
    wait -n -p gone
    grep -q finished journal && sleep 1 && exit
    echo "The launcher left ${{node_of[$gone]}}"
done
# On SIGTERM the launcher that keeps the rendezvous would linger, and hold up the requeue.
{LIST_STEPS} --jobs=$SLURM_JOB_ID | grep -v batch | xargs -r scancel --signal=KILL
scontrol requeue $SLURM_JOB_ID"""


def trainkeep(*, torchrun=True, selfcheck=True, options=""):
    launcher = "torchrun --nproc-per-node 1" if torchrun else "python"
    return f"""#SBATCH --nodes={RANKS + SPARES} --requeue --no-kill
trainkeep supervise --spares {SPARES} --checkpoint-dir checkpoints --max-restarts 1000 \\
    --hang-timeout {TIMEOUT}s {"" if selfcheck else "--no-selfcheck"} \\
    -- {launcher} {RANK} trainkeep {options}"""


def uninterrupted():
    return f"""#SBATCH --nodes={RANKS}
{_PORT}
export MASTER_ADDR=127.0.0.1 MASTER_PORT=$PORT WORLD_SIZE={RANKS}
srun bash -c 'RANK=$SLURM_PROCID exec python {RANK} uninterrupted --pace 0'"""
