"""`Model`, its scores, and its files."""

from minnet.model.model import Model

__all__ = ["Model"]
