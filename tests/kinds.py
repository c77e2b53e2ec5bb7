"""The kinds of GEMM that configurations are built and run for."""

import torch
from oracles import CODES

from onepass.gemm.problem import describe
from onepass.quant.constants import group_of

E4M3, _, INT8 = CODES
# a's type and scales, w's type and scales, and the epilogue
KINDS = {
    "fp8": (E4M3, "row", E4M3, "row", {}),
    "int8": (INT8, "row", INT8, "tensor", {"activation": "gelu", "residual": True, "out_dtype": torch.float32}),
    "codes": (E4M3, "row", E4M3, "row", {"activation": "gelu_tanh", "quantize_to": E4M3}),
    "int8 codes": (INT8, "row", INT8, "row", {"activation": "gelu_tanh", "quantize_to": INT8}),
    "blocks": (E4M3, (1, 128), E4M3, (128, 128), {"activation": "gelu_tanh", "quantize_to": E4M3}),
    "plain blocks": (E4M3, (1, 128), E4M3, (128, 128), {}),
    "hidden": (E4M3, (1, 128), E4M3, "row", {"residual": True}),
    "strips": (INT8, (128, 128), INT8, (1, 128), {"residual": True}),
    "gated": (E4M3, "tensor", E4M3, (128, 128), {"activation": "swiglu", "residual": True}),
    "gated codes": (E4M3, "row", E4M3, "row", {"activation": "geglu", "quantize_to": INT8}),
    "weight only": (torch.bfloat16, "tensor", E4M3, "row", {"residual": True}),
    "weight only, wide": (torch.bfloat16, "tensor", INT8, "row", {"activation": "gelu"}),
    "weight only, blocks": (torch.float16, "tensor", INT8, (1, 128), {"activation": "swiglu"}),
}


def problem_of(kind):
    a_type, a_per, w_type, w_per, options = KINDS[kind]
    out = options.get("quantize_to") or options.get("out_dtype", torch.bfloat16)
    operands = a_type, group_of(a_per), w_type, group_of(w_per)
    return describe(*operands, options.get("activation"), out, False, "residual" in options)
