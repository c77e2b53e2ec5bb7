"""Prints the table of worst errors in docs/numerics.md, for the best device: python tests/worst_errors.py"""

import numpy as np
import oracles
import torch
from test_activation import FUNCTIONS, PYTORCH, both_ways

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"| On {device} | value: onepass | PyTorch | derivative: onepass | PyTorch |")
    for name in FUNCTIONS:
        for dtype in torch.bfloat16, torch.float16:
            x = torch.arange(-32768, 32768).short().view(dtype)
            x, cells = x[x.isfinite()].to(device), []
            ours, theirs = both_ways(x, FUNCTIONS[name]), both_ways(x, PYTORCH[name])
            for true, *pair in zip(getattr(oracles, name)(oracles.wide(x)), ours, theirs, strict=True):
                for got in pair:
                    errors = oracles.ulps(got, true)[np.abs(true) >= 2.0**-126]
                    broken = (~np.isfinite(errors)).sum()
                    cells.append(
                        f"{errors[np.isfinite(errors)].max():.3g}" + (f"; {broken} not finite" if broken else "")
                    )
            print(f"| {name}, {str(dtype).removeprefix('torch.')} |", " | ".join(cells), "|")
