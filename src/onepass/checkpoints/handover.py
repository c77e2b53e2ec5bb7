"""Another library's quantised files, under transformers' `from_pretrained`.

It loads the model without the weights that the files have quantised, and `load_quantized` then fills those in.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onepass.checkpoints.files import PathLike
from onepass.checkpoints.foreign import settings_beside
from onepass.checkpoints.load import load_quantized, quantized_in
from onepass.models import experts
from onepass.models.report import Report


class Handover:
    def __init__(self, model: Any, path: Path, device_map: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
        if len(places) > 1 or places & {"auto", "balanced", "balanced_low_0", "sequential", "disk"}:
            raise ValueError(
                f"device_map must name one device for a file that is quantised already, got {device_map!r}"
            )
        self._path, self._ignored, self._withheld = path, model._keys_to_ignore_on_load_unexpected, []
        for module in quantized_in(model, path):
            vars(module)["_is_hf_initialized"] = True
            for name in experts.own_names(module) if experts.is_experts(module) else ["weight"]:
                self._withheld.append((module, name, getattr(module, name)))
                setattr(module, name, None)
        model._keys_to_ignore_on_load_unexpected = {".*"}  # `load_quantized` answers for every key

    def finish(self, model: Any) -> Report:
        device, model._keys_to_ignore_on_load_unexpected = model.device, self._ignored
        for module, name, parameter in self._withheld:
            setattr(module, name, parameter)
        return load_quantized(model, self._path, device=device)


def handover(model: Any, files: Sequence[PathLike], device_map: Any) -> Handover | None:
    """None unless the settings beside `files` are another library's."""
    first = Path(files[0])
    _, config = settings_beside(first.parent)
    if config is None or config.get("quant_method") == "onepass":
        return None
    return Handover(model, first if len(files) == 1 else first.parent, device_map)
