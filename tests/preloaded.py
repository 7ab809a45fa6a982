"""The fork server imports this once, which spares each forked process several seconds."""

import gc
import importlib

for name in ("pytest", "abnkit.rewrite", "torch._inductor.compile_fx", "torch.distributed.nn"):
    importlib.import_module(name)
gc.freeze()  # or a child's first collection would copy every page of these modules
