"""Under SLURM: who starts the ranks, and requeueing.

Lightning takes every task of the job for a running rank. So it trains on one device if there is one task, whatever
`devices` says, and waits for ever if there are several and the script has no `srun`.
"""

import logging
import os
import subprocess
from typing import Any

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from ltune.errors import require

log = logging.getLogger(__name__)


def device_count(devices: Any) -> int | None:
    """None if `trainer.devices` leaves it open."""
    if isinstance(devices, str) and "," in devices:
        devices = [index for index in devices.split(",") if index.strip()]
    return len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else None


def _is_in_charge() -> bool:
    is_shell = SLURMEnvironment.job_name() in ("bash", "interactive")
    return "SLURM_NTASKS" in os.environ and not is_shell and not TorchElasticEnvironment.detect()


def has_started_ranks() -> bool:
    """Whether this is one of several tasks of `srun`."""
    in_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return _is_in_charge() and int(os.environ["SLURM_NTASKS"]) > 1 and "SLURM_PROCID" in os.environ and not in_script


def environment() -> SLURMEnvironment:
    """Of ranks that `srun` has started."""
    per_node = int(os.environ["SLURM_NTASKS"]) // int(os.environ.get("SLURM_NNODES", 1))
    os.environ["SLURM_NTASKS_PER_NODE"] = str(per_node)  # Lightning refuses a job that gave --ntasks alone
    return SLURMEnvironment()


def placement(devices: Any, nodes: int) -> tuple[ClusterEnvironment | None, Any]:
    """The cluster environment, or None outside SLURM, and what `trainer.devices` comes to."""
    if not _is_in_charge():
        return None, devices
    tasks, job_nodes = int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_NNODES", 1))
    if not has_started_ranks():
        require(
            nodes == 1,
            f"trainer.num_nodes is {nodes}, but SLURM started one process. Start one for each device:\n"
            f"  srun --nodes={nodes} --ntasks-per-node={device_count(devices) or 'GPUS'} ltune ...",
        )
        if job_nodes > 1:
            log.warning(f"The job has {job_nodes} nodes, and this runs on one. Start it with srun to use them all.")
        return LightningEnvironment(), devices

    per_node, requested = tasks // job_nodes, device_count(devices)
    require(
        tasks % job_nodes == 0 and "," not in os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""),
        f"SLURM spread {tasks} tasks unevenly over {job_nodes} nodes. Use --ntasks-per-node instead of --ntasks.",
    )
    require(nodes == job_nodes, f"trainer.num_nodes is {nodes}, but the SLURM job has {job_nodes}. Make them equal.")
    require(
        requested in (None, per_node),
        f"trainer.devices is {requested}, but SLURM started {per_node} tasks on each node, and each takes one device. "
        f"Set trainer.devices to {per_node}, or use --ntasks-per-node={requested}.",
    )
    return environment(), devices if requested else per_node


def requeue() -> None:
    """Put this job back in the queue. SLURM then ends it, and later runs its script again."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # one task has the array's own id, which would requeue them all
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(f"Job {job} was not requeued: {str(getattr(error, 'stderr', None) or error).strip()}")
    else:
        log.info(f"Job {job} is requeued.")
