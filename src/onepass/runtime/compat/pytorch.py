"""PyTorch's private interfaces."""

from collections.abc import Callable, Iterable
from typing import Any

from onepass.runtime.compat import tested


def register_container(
    cls: type,
    name: str,
    fields: tuple[str, ...],
    context: Callable[[Any], str],
    build: Callable[[Iterable[Any], str], Any],
) -> None:
    """Let `torch.export`, `torch.func` and hooks find the tensors in the `fields` of `cls`."""

    def register() -> None:
        from torch.utils import _pytree

        _pytree.register_pytree_node(
            cls,
            lambda value: ([getattr(value, field) for field in fields], context(value)),
            build,
            serialized_type_name=name,
            flatten_with_keys_fn=lambda value: (
                [(_pytree.GetAttrKey(field), getattr(value, field)) for field in fields],
                context(value),
            ),
        )

    tested("PyTorch", register, None, optional=False)
