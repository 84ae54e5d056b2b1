"""flash-attn and NVIDIA's apex, where they are installed. apex builds each of its extensions only on request."""

import importlib
import importlib.util
from types import ModuleType

import torch


class Packages:
    """Each method gives a module, or None if the device cannot use it. Nothing is imported until it is asked for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.problems: list[str] = []  # of what is installed and does not work

    def flash_attn(self) -> ModuleType | None:
        module = self._load("flash-attn", "flash_attn")
        if module is None or torch.cuda.get_device_capability(self._device)[0] < 8:
            return None
        if not hasattr(module, "flash_attn_varlen_func"):
            self.problems.append("flash-attn is installed but not used, because it lacks the functions of version 2")
            return None
        return module

    def apex_adam(self) -> ModuleType | None:
        return self._load("apex's Adam", "amp_C")

    def apex_norms(self) -> ModuleType | None:
        # The extension first: PyPI has an unrelated package of apex's name.
        return self._load("apex's norm", "fused_layer_norm_cuda", "apex.normalization.fused_layer_norm")

    def apex_wgrad(self) -> ModuleType | None:
        return self._load("apex's weight-gradient kernel", "fused_weight_gradient_mlp_cuda")

    def try_all(self) -> list[str]:
        """The `problems` of every package, whatever a job would use."""
        for load in (self.flash_attn, self.apex_adam, self.apex_norms, self.apex_wgrad):
            load()
        return self.problems

    def _load(self, title: str, *names: str) -> ModuleType | None:
        """The last of the modules. The first says whether the package is installed."""
        if self._device.type != "cuda" or importlib.util.find_spec(names[0]) is None:
            return None
        try:
            modules = [importlib.import_module(name) for name in names]
        except Exception as error:  # a build for another torch or CUDA fails in many ways
            cause = f"{type(error).__name__}: {error}"
            self.problems.append(f"{title} is installed but not used, because it fails to import: {cause}")
            return None
        return modules[-1]
