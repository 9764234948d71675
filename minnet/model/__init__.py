"""`Model`, its scores, and its files.

files (atomic writes, locks) -> container (safetensors) -> description (the net, as JSON)
-> model_file -> model
"""

from minnet.model.model import Model

__all__ = ["Model"]
