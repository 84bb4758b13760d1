"""Lets SGLang start without its GPU kernels and torchvision, which it imports but a text model never calls.

Python runs this file at start if its folder is on PYTHONPATH.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

_ABSENT = ("sgl_kernel", "torchvision")
_IMAGE_CODE = "sglang.srt.multimodal.exact_gpu_image_preprocess"
_real_find_spec = importlib.util.find_spec


class _StandIns:
    def find_spec(self, name, path=None, target=None):
        if name == "sglang.srt.lora.layers":
            _never_pin_memory()
        is_absent = name.partition(".")[0] in _ABSENT or name == _IMAGE_CODE
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            # A kernel that is called must fail, and not return a wrong result.
            is_kernel = module.__name__.startswith("sgl_kernel")
            return MagicMock(side_effect=NotImplementedError(name) if is_kernel else None)

        module.__getattr__ = anything


def _never_pin_memory():
    """The code for adapters pins memory, which needs a GPU and changes no result."""
    import torch

    def unpinned(make):
        return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)

    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)


def _find_spec(name, package=None):
    """`transformers` asks before it imports, and gets the truth."""
    return None if name.partition(".")[0] in _ABSENT else _real_find_spec(name, package)


sys.meta_path.insert(0, _StandIns())
importlib.util.find_spec = _find_spec
