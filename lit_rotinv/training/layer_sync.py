"""Synchronized batch norm that keeps timm's fused activations."""

from lightning.pytorch.plugins import LayerSync
from torch import nn


class TimmSyncBatchNorm(LayerSync):
    """Lightning's conversion replaces timm's BatchNormAct2d with a layer without its activation."""

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm

        self.originals = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
        }
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        for name, original in self.originals.items():
            converted = model.get_submodule(name)
            original.load_state_dict(converted.state_dict(keep_vars=True), assign=True)
            model.set_submodule(name, original.train(converted.training))
        return model
