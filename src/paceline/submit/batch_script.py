"""Write the script that `sbatch` is given."""

import re
import shlex
import sys
from pathlib import Path

import jinja2
from huggingface_hub import constants

from paceline.spec.errors import UserError
from paceline.submit.order import Order

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
_PORT = "$((20000 + SLURM_JOB_ID % 10000))"  # jobs may share a node
_ASKS_FOR = {
    "gpus": re.compile(r"--gres[= ]\S*gpu|--gpus|-G"),
    "cores": re.compile(r"--cpus-per-|-c"),
    "memory": re.compile(r"--mem[= ]|--mem-per-"),
}


def batch_script(order: Order) -> str:
    job, slurm = order.site.job, order.site.slurm
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["quote"] = shlex.quote
    # A job that can do without a node must outlive it. Any other is better off in the queue again.
    options = ["--no-kill", "--wait=0"] if _is_elastic(order) else ["--wait=60"]
    return templates.get_template("array.sh.j2" if order.is_array else "batch.sh.j2").render(
        tasks=order.all_nodes,
        directives=_directives(order),
        grace_s=order.grace_s,
        setup=slurm.setup,
        workdir=str(Path.cwd()),
        env=(_OFFLINE if slurm.offline else {}) | _hub_cache(order) | order.env,
        run=str(order.folder.path),
        python=[*_container(order), job.python or ("python" if job.image else sys.executable)],
        arguments=order.on_nodes,
        port=(job.port or _PORT) if order.meets else None,
        options=["--kill-on-bad-exit=0", *options],
    )


def _is_elastic(order: Order) -> bool:
    return order.all_nodes > order.nodes[0]


def _directives(order: Order) -> list[str]:
    """Slurm refuses two ways of asking for one thing, so a raw line replaces ours."""
    raw = [line.strip().removeprefix("#SBATCH").strip() for line in order.site.slurm.sbatch]
    is_whole = order.has_gpus and order.is_whole_node and not order.site.job.cores_per_device
    sizes = {
        "gpus": order.has_gpus and f"--gpus-per-node={order.devices}",
        "cores": "--exclusive" if is_whole else f"--cpus-per-task={order.cores}",
        "memory": (is_whole or order.memory_gib) and f"--mem={order.memory_gib}G",
    }
    if order.is_array:
        raw = [line for line in raw if not _ASKS_FOR["gpus"].match(line)]
    array = [f"--array=0-{order.all_nodes - 1}", "--nodes=1"]
    shape = [f"--nodes={order.all_nodes}", f"--signal=B:USR1@{order.grace_s}"]
    return [
        *(array if order.is_array else shape),
        "--ntasks-per-node=1",
        *(x for name, x in sizes.items() if x and not any(map(_ASKS_FOR[name].match, raw))),
        "--requeue",
        *["--no-kill"] * _is_elastic(order),
        "--open-mode=append",
        *raw,
    ]


def _hub_cache(order: Order) -> dict[str, str]:
    is_needed = order.site.job.image or order.site.slurm.offline
    return {"HF_HUB_CACHE": constants.HF_HUB_CACHE} if is_needed else {}


def _container(order: Order) -> list[str]:
    """What goes between `srun` and the interpreter. Each folder is seen under its own path."""
    image, slurm, here = order.site.job.image, order.site.slurm, str(Path.cwd())
    if image is None:
        return []
    hub = [constants.HF_HUB_CACHE] * Path(constants.HF_HUB_CACHE).is_dir()
    folders = [*dict.fromkeys([here, str(order.folder.path), *hub, *slurm.mounts])]
    if odd := next((each for each in folders if re.search(r"[,:\\\n]", each)), None):
        raise UserError(f"{slurm.container} cannot mount {odd!r}, for the marks in its name.")
    mounts = ",".join(f"{each}:{each}" for each in folders)
    if slurm.container == "pyxis":
        values = {"image": image, "mounts": mounts, "workdir": here}
        values |= {"env": ",".join([*_hub_cache(order), *order.env])}
        # A hook of enroot's may set these, as if each node's launcher were a worker.
        unset = ["env", *(f"--unset={name}" for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))]
        return [*(f"--container-{key}={value}" for key, value in values.items()), *unset]
    return [
        "apptainer",
        "exec",
        *["--nv"] * order.has_gpus,
        f"--bind={mounts}",
        f"--pwd={here}",
        image,
    ]
