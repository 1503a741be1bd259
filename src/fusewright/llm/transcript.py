"""The sequences of a `generate` call as they grow: who has finished, the padding after that, and the streamer."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor

# These read nothing but the tokens and the clock, so they can run on the host while the device is steps ahead.
_HOST_CRITERIA = (transformers.StopStringCriteria, transformers.MaxTimeCriteria)


class Transcript:
    def __init__(self, input_ids: Tensor, criteria: Any, pad: Tensor | None, streamer: Any) -> None:
        self._prompts, self._streamer = input_ids, streamer
        self._columns: list[list[int]] = []
        self._finished = [False] * len(input_ids)
        self._pad = int(pad) if pad is not None and any(hasattr(each, "eos_token_id") for each in criteria) else None
        self._end_tokens: set[int] = set()
        self._criteria = transformers.StoppingCriteriaList()
        self.most_new_tokens = math.inf
        for criterion in criteria:
            if type(criterion) is transformers.MaxLengthCriteria:
                self.most_new_tokens = min(self.most_new_tokens, max(criterion.max_length - input_ids.shape[1], 1))
            elif type(criterion) is transformers.EosTokenCriteria:
                self._end_tokens.update(criterion.eos_token_id.flatten().tolist())
            else:
                self._criteria.append(criterion)
        self.has_users_criteria = any(type(criterion) not in _HOST_CRITERIA for criterion in self._criteria)
        self._for_criteria = input_ids if self.has_users_criteria or not self._criteria else input_ids.cpu()

    def add(self, tokens: list[int], scores: Any = None) -> list[int]:
        """Append a token to each sequence, or padding to one that has finished. Returns what was appended."""
        if self._pad is not None:
            tokens = [self._pad if done else token for token, done in zip(tokens, self._finished, strict=True)]
        self._columns.append(tokens)
        stops = [token in self._end_tokens for token in tokens]
        if self._criteria:
            self._for_criteria = _extended(self._for_criteria, [tokens])
            verdicts = self._criteria(self._for_criteria, scores).tolist()
            stops = [stop or verdict for stop, verdict in zip(stops, verdicts, strict=True)]
        self._finished = [done or stop for done, stop in zip(self._finished, stops, strict=True)]
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        return tokens

    @property
    def is_complete(self) -> bool:
        return all(self._finished) or len(self._columns) >= self.most_new_tokens

    def sequences(self) -> Tensor:
        return _extended(self._prompts, self._columns) if self._columns else self._prompts


def _extended(sequences: Tensor, columns: list[list[int]]) -> Tensor:
    return torch.cat([sequences, torch.tensor(columns, device=sequences.device).T], 1)
