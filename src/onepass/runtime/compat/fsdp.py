"""FSDP2 of PyTorch 2.11, which raises on any integer parameter. Later releases shard those."""

import importlib
import sys
from functools import cache
from typing import Any

import torch

from onepass.runtime import compat

_SETUP = "torch.distributed.fsdp._fully_shard._fsdp_init"
_AFFECTED = torch.__version__ < "2.12" and torch.distributed.is_available()


def _wrap_its_list_of_states() -> None:
    setup: Any = importlib.import_module(_SETUP)
    listed = setup._get_managed_states

    def with_integers_as_buffers(*args: Any, **kwargs: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        parameters, buffers = listed(*args, **kwargs)
        integers = [each for each in parameters if each.dtype in (torch.int8, torch.uint8)]
        return [each for each in parameters if each.dtype not in (torch.int8, torch.uint8)], buffers + integers

    setup._get_managed_states = with_integers_as_buffers


@cache
def _wrap_once() -> None:
    compat.tested("PyTorch", _wrap_its_list_of_states, None, optional=False)


def allow_integer_codes() -> None:
    """Have it keep them whole, as it does buffers. Importing it is slow, so this waits for a sign of its use."""
    if _AFFECTED and (_SETUP in sys.modules or torch.distributed.is_initialized()):
        _wrap_once()
