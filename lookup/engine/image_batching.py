"""What a forward batch needs for the sequences that have pictures: their features, and their RoPE positions."""

import dataclasses

import numpy as np
import torch

from lookup.engine.request_images import RequestImages
from lookup.engine.sequence import SequenceState
from lookup.runners.base import ForwardBatch, ImageNodes, Segment


def with_images(batch: ForwardBatch, sequences: list[SequenceState]) -> ForwardBatch:
    seeing = [
        (segment, images)
        for segment, sequence in zip(batch.segments, sequences, strict=True)
        if (images := sequence.request.images)
    ]
    if not seeing:
        return batch
    return dataclasses.replace(batch, images=_image_nodes(seeing), rope_positions=_rope_positions(batch, seeing))


def _image_nodes(seeing: list[tuple[Segment, RequestImages]]) -> ImageNodes | None:
    nodes = []
    last_nodes = []
    features: list[torch.Tensor] = []
    for segment, images in seeing:
        start = len(segment.context)
        stop = start + segment.trunk
        if start > images.places[-1]:
            continue
        places = images.places[(images.places >= start) & (images.places < stop)]
        block_stops = images.block_stops[np.searchsorted(images.block_stops, places, side="right")]
        nodes.append(segment.start + places - start)
        last_nodes.append(segment.start + np.minimum(block_stops, stop) - 1 - start)
        features += images.features(start, stop)
    if not features:
        return None
    return ImageNodes(
        nodes=np.concatenate(nodes).astype(np.int32),
        features=torch.cat(features, dim=1),
        last_nodes=np.concatenate(last_nodes).astype(np.int32),
    )


def _rope_positions(batch: ForwardBatch, seeing: list[tuple[Segment, RequestImages]]) -> np.ndarray | None:
    """[3, node]. After its prompt, a sequence's tokens and draft nodes go on from the prompt's highest position."""
    if all(images.rope_positions is None for _, images in seeing):
        return None
    positions = np.tile(batch.positions, (3, 1))
    for segment, images in seeing:
        if images.rope_positions is not None:
            start = len(segment.context)
            in_prompt = images.rope_positions[:, start : start + segment.trunk]
            after_prompt = segment.start + in_prompt.shape[1]
            positions[:, segment.start : after_prompt] = in_prompt
            positions[:, after_prompt : segment.stop] += images.rope_offset
    return positions
