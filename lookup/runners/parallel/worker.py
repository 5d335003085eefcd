"""A rank other than 0: it loads its share of the model, and repeats rank 0's passes."""

import dataclasses
import logging
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from lookup.errors import LoadError, first_line
from lookup.footprint import release_startup_memory
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.discovery import DrafterFiles
from lookup.models.transforms.shard import shard, shard_drafter
from lookup.progress import silent
from lookup.runners.base import Runner
from lookup.runners.parallel.group import RankGroup
from lookup.runners.parallel.messages import LOADED, READY, Call, ContextCodec, Job, send
from lookup.runners.sampling import SamplingMetadata
from lookup.runners.select import describe_model
from lookup.sharing import follow_rank_zero

if TYPE_CHECKING:
    from lookup.runners.parallel.lifeline import Lifeline

logger = logging.getLogger(__name__)


def serve(connection: Connection, lifeline: "Lifeline") -> None:
    """Returns once something has failed. Only the rank at fault reports it. If rank 0 is gone, that report raises."""
    job: Job = connection.recv()
    logging.basicConfig(format=f"%(asctime)s %(levelname)s Rank {job.rank}: %(message)s", level=logging.ERROR)
    send(connection, READY)
    lifeline.folder = folder = connection.recv()
    group = None
    try:
        group = RankGroup(job.rank, job.size, folder, job.options.device)
        runner = _load(job, group)
        runner.bind_thread()
        release_startup_memory()
        send(connection, LOADED)
        contexts = ContextCodec()
        while True:
            _obey(connection.recv(), runner, contexts)
    except LoadError as error:
        send(connection, str(error))
    except Exception as error:
        if not (group and group.is_broken):
            send(connection, first_line(error))
            logger.exception("The model has failed")


def _load(job: Job, group: RankGroup) -> Runner:
    options = dataclasses.replace(job.options, ranks=group)
    checkpoint = Checkpoint(job.name, job.path, job.quantization)
    checkpoint.fit_context(options.max_model_len if options.context_is_fixed else None)
    if options.pools:
        checkpoint.allow_no_head()
    model = describe_model(checkpoint, job.adapters, job.images, silent)
    share = shard(model, job.rank, job.size)
    drafter = None
    if job.drafter:
        files = DrafterFiles(job.drafter.name, True, job.drafter.path, checkpoint)
        drafter = shard_drafter(files.describe(model), model, share, job.rank, job.size)
    return job.load(checkpoint, share, options, silent, drafter)


def _obey(call: Call, runner: Runner, contexts: ContextCodec) -> None:
    follow_rank_zero(call.threads)
    for key in call.released:
        contexts.release(key)
        runner.release(key)
    if call.batch is None:
        runner.discard(call.argument)
        return
    batch = contexts.decode(call.batch)
    if call.method == "step":  # Only rank 0's samples count, so masks and penalties are never sent.
        runner.run(batch, SamplingMetadata.of(len(batch.outputs)))
    elif call.method == "logits":
        runner.logits(batch)
    else:
        assert runner.drafter
        runner.drafter.run(batch, call.argument)
