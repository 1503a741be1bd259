"""For calls that need more than tokens: the real processors between compiled steps, the scores, and a real cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.llm.sampling import Ticket
from fusewright.llm.transcript import Transcript
from fusewright.llm.workspace import Request, Workspace


class Processing:
    """Chooses tokens with the same calls as `transformers` makes."""

    def __init__(self, workspace: Workspace, transcript: Transcript, processors: Any, config: Any) -> None:
        self._logits, self._transcript = workspace.mailbox.logits, transcript
        self._processors, self._do_sample = processors, config.do_sample
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None

    def choose(self) -> Ticket:
        sequences = self._transcript.sequences()
        logits = self._logits[: len(sequences)].to(sequences.device, torch.float32, copy=True)
        scores = self._processors(sequences, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return (torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._do_sample else scores.argmax(-1)).tolist


def fill_cache(cache: Any, workspace: Workspace, requests: Sequence[Request], length: int) -> None:
    """Copy the requests' pages and states into an empty cache of `transformers`, padded on the left to one length."""
    anatomy, page_size = workspace.anatomy, workspace.capacity.page_size
    positions = np.arange(length) - np.array([[length - request.cached] for request in requests])
    is_padding, positions = torch.from_numpy(positions < 0).to(anatomy.device), positions.clip(min=0)
    pages = np.take_along_axis(workspace.table[: len(requests)], positions // page_size, 1)
    places = torch.from_numpy(pages.astype(np.int64) * page_size + positions % page_size).to(anatomy.device)
    for paged, tensors in zip(anatomy.paged, workspace.pages, strict=True):
        if paged.layer is not None:
            parts = [tensor.flatten(0, 1)[places] for tensor in tensors]
            if paged.is_latent:
                parts = list(parts[0][:, :, None].split([size[-1] for size in paged.sizes], -1))
            cache.update(*(x.masked_fill(is_padding[..., None, None], 0).transpose(1, 2) for x in parts), paged.layer)
    for state, stored in zip(anatomy.states, workspace.states, strict=True):
        state.write(cache, stored[: len(requests)])
        # Newer versions count a recurrent layer's tokens.
        if (count := getattr(cache.layers[state.layer], "cumulative_length_linear", None)) is not None:
            count.fill_(length)
