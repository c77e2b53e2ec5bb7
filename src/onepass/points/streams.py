"""Reading tensors on other streams than the one that wrote them."""

import torch
from torch import Tensor

from onepass.points.clouds import capturing


class StreamHandoff:
    """GPU tensors that the current stream has just been told to write."""

    def __init__(self, device: torch.device, *tensors: Tensor | None) -> None:
        self._device, self._tensors = device, [tensor for tensor in tensors if tensor is not None]
        stream = torch.accelerator.current_stream(device)
        self._written, self._readers = stream.record_event(), {stream.stream_id}

    def wait(self) -> None:
        """Make the current stream wait for the tensors, and the allocator wait for it before it reuses their memory."""
        stream = torch.accelerator.current_stream(self._device)
        # A capture cannot wait for work outside it, and `torch.cuda.graph` has already synchronised.
        if stream.stream_id not in self._readers and not capturing(self._device):
            stream.wait_event(self._written)
            for tensor in self._tensors:
                tensor.record_stream(stream)
            self._readers.add(stream.stream_id)
