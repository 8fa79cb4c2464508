"""What training a classifier and training a segmenter have in common."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lit_rotinv.datasets.info import Batch, DataInfo
from lit_rotinv.errors import InputError, check_range
from lit_rotinv.evaluation.metrics import Evaluation
from lit_rotinv.evaluation.rotations import Predictor
from lit_rotinv.inference.engine import create_engine
from lit_rotinv.models.checkpoint import NormalizedModel, load_model
from lit_rotinv.models.registry import get_model_spec
from lit_rotinv.models.weights import copy_weights, find_output_keys
from lit_rotinv.tasks.muon import Muon

log = logging.getLogger(__name__)
WARM_UP_FRACTION = 0.05
# The loss by step is subsampled to about this many points.
LOGGED_STEP_COUNT = 1000
# In `balanced` weights, a class of a few stray pixels counts as this frequent.
MIN_CLASS_FREQUENCY = 0.005


class Task(LightningModule, ABC):
    """Trains a named model, whose bands and classes come from the `info` of the data module.

    Args:
        name: A model such as nin_ring, or on the command line the class path of your own.
        options: Changes to its architecture, as in --model.options.width 0.5.
        lr: The learning rate.
        bias_lr_share: The factor on `lr` for biases, norms and σ. Without batch norm, the thesis's
            small initial filters give a signal so weak that biases at the full rate dominate it.
        weight_decay: Decoupled weight decay, on all but biases, norms and σ.
        schedule: `linear` warms up and then decays to zero; the papers use `constant`.
        class_weights: A loss weight for each class, or `balanced` for the inverse square root of
            its frequency.
        init_from: A run directory or checkpoint to fine-tune. Its output layer is kept for the
            classes of the same name.
        compile: Train through torch.compile, which needs a C++ compiler.
        optimizer: `muon` takes `steerable` further than `adamw` in the same steps.
        encoder_lr_share: The factor on `lr` for the submodule `encoder`, if it is pretrained.
        freeze_norm: Keep the pretrained statistics in the batch norm layers of `encoder`. Those of
            a few crops are noisy. It has no effect on a model without pretrained weights.
    """

    task: ClassVar[str]
    model: NormalizedModel
    loss_weights: Tensor | None

    def __init__(
        self,
        name: str,
        options: dict[str, Any] | None = None,
        lr: float = 0.003,
        bias_lr_share: float = 1.0,
        weight_decay: float = 0.1,
        schedule: Literal["linear", "constant"] = "linear",
        class_weights: list[float] | Literal["balanced"] | None = None,
        init_from: Path | None = None,
        compile: bool = False,
        optimizer: Literal["adamw", "muon"] = "adamw",
        encoder_lr_share: float = 1.0,
        freeze_norm: bool = False,
    ) -> None:
        super().__init__()
        if not lr > 0:
            raise InputError(f"lr must be > 0, got {lr}")
        check_range("weight_decay", weight_decay, 0)
        check_range("bias_lr_share", bias_lr_share, 0)
        check_range("encoder_lr_share", encoder_lr_share, 0)
        self.encoder_lr_factor = encoder_lr_share
        self.freeze_norm = freeze_norm
        self.name = name
        self.options = options or {}
        self.lr = lr
        self.bias_lr_factor = bias_lr_share
        self.weight_decay = weight_decay
        self.schedule = schedule
        self.class_weights = class_weights
        self.init_from = init_from
        self.use_compile = compile
        self.use_muon = optimizer == "muon"
        self.scores: dict[str, float] = {}
        self.details: dict[str, Any] = {}
        self.epoch_loss = 0.0
        self._losses: list[tuple[int, Tensor]] = []
        # In a list, so that it is not also registered as a submodule of the task.
        self._user_networks: list[nn.Module] = []

    @abstractmethod
    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss of float32 `logits` against int64 `labels`."""

    @abstractmethod
    def get_angle_sweep_size(self) -> int:
        """Return the number of test samples that are scored at all angles."""

    def set_network(self, network: nn.Module) -> None:
        """Train this module, in place, instead of the registry's model `name`."""
        self._user_networks = [network]

    @property
    def user_network(self) -> nn.Module | None:
        return next(iter(self._user_networks), None)

    def load_source_model(self) -> NormalizedModel | None:
        """Return the model of `init_from`, if that is set."""
        return (
            load_model(self.init_from, copy.deepcopy(self.user_network)) if self.init_from else None
        )

    def build_model(self, info: DataInfo, load_weights: bool = True) -> None:
        """Create `model` for the data. Without `load_weights`, a checkpoint must supply them."""
        if self.user_network is None and (task := get_model_spec(self.name).task) != info.task:
            raise InputError(f"{self.name} is a model for {task}, but the data are for {info.task}")
        source = self.load_source_model()
        if source and (source.name != self.name or len(source.data.mean) != len(info.mean)):
            raise InputError(
                f"{self.init_from}: holds {source.name} for {len(source.data.mean)} band(s), "
                f"not {self.name} for {len(info.mean)}"
            )
        options = (source.options if source else {}) | self.options
        load_pretrained = load_weights and source is None
        self.model = NormalizedModel(self.name, options, info, load_pretrained, self.user_network)
        if source and load_weights:
            self._load_source_weights(source)
        self.register_buffer("loss_weights", self._compute_loss_weights(info), persistent=False)
        if self.use_compile:
            # Compiling in place leaves the checkpoint's keys unchanged.
            self.model.network.compile()

    def _load_source_weights(self, source: NormalizedModel) -> None:
        classes = self.model.data.classes
        source_classes = source.data.classes
        indices = {i: source_classes.index(x) for i, x in enumerate(classes) if x in source_classes}
        if new_classes := [name for name in classes if name not in source_classes]:
            log.info("%s lacks the classes %s: their outputs are new.", self.init_from, new_classes)
        output_keys = find_output_keys(self.model, self.model.spec.head, len(classes))
        try:
            copy_weights(source, self.model, output_keys, indices)
        except InputError as error:
            raise InputError(
                f"{self.init_from}: does not fit options {self.options}: {error}"
            ) from error

    def _compute_loss_weights(self, info: DataInfo) -> Tensor | None:
        is_redundant = self.class_weights == "balanced" and info.has_balanced_crops
        if self.class_weights is None or is_redundant:
            return None
        if self.class_weights == "balanced":
            counts = torch.tensor(info.class_counts, dtype=torch.float64)
            return (counts / counts.sum()).clamp_min(MIN_CLASS_FREQUENCY).rsqrt().float()
        if len(self.class_weights) != len(info.classes):
            raise InputError(f"class_weights needs a weight for each of {', '.join(info.classes)}")
        check_range("class_weights", min(self.class_weights), 0)
        return torch.tensor(self.class_weights, dtype=torch.float32)

    def _get_datamodule(self) -> Any:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(type(datamodule), "info"):
            raise InputError(
                "the data module has no `info`; wrap your own data with "
                "lit_rotinv.training.user_data.UserData.wrap"
            )
        return datamodule

    def configure_model(self) -> None:
        if not hasattr(self, "model"):
            self.build_model(self._get_datamodule().info)
            self.model.lineage = self._get_datamodule().lineage

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def _is_pretrained(self, name: str) -> bool:
        """Return whether the parameter or submodule `name` is part of a pretrained encoder."""
        return bool(self.model.options.get("pretrained")) and "encoder" in name.split(".")

    def _group_parameters(self) -> list[dict[str, Any]]:
        """Return a group of weights and one of biases, for each learning rate."""
        by_lr: dict[float, list[Tensor]] = {self.lr: []}
        for name, parameter in self.named_parameters():
            factor = self.encoder_lr_factor if self._is_pretrained(name) else 1
            by_lr.setdefault(self.lr * factor, []).append(parameter)
        groups: list[dict[str, Any]] = []
        for lr, parameters in by_lr.items():
            groups.append({"params": [p for p in parameters if p.ndim > 1], "lr": lr})
            biases = [p for p in parameters if p.ndim <= 1]
            groups.append({"params": biases, "weight_decay": 0.0, "lr": lr * self.bias_lr_factor})
        return groups

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups = self._group_parameters()
        # Under fp16 a fused optimizer unscales the gradients itself, too late to clip or for Muon.
        fused = not (self.trainer.gradient_clip_val or self.use_muon)
        optimizer_class = Muon if self.use_muon else torch.optim.AdamW
        optimizer = optimizer_class(groups, self.lr, weight_decay=self.weight_decay, fused=fused)
        if self.schedule == "constant":
            return optimizer
        step_count = self.trainer.estimated_stepping_batches
        if not 0 < step_count < math.inf:
            raise InputError("--trainer.max_epochs or --trainer.max_steps must be > 0")

        def compute_factor(step: int) -> float:
            warm_up = (step + 1) / (WARM_UP_FRACTION * step_count)
            return min(1, warm_up, (step_count - step) / ((1 - WARM_UP_FRACTION) * step_count))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_factor)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def on_train_epoch_start(self) -> None:
        if self.freeze_norm:
            for name, module in self.named_modules():
                if self._is_pretrained(name) and isinstance(module, _BatchNorm):
                    module.eval()

    def compute_batch_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Run the model on a training batch, and return the loss."""
        return self.compute_loss(self(images).float(), labels)

    def training_step(self, batch: Batch) -> Tensor:
        loss = self.compute_batch_loss(batch.images, batch.labels.long())
        # Logging each step would synchronize with the device, so the epoch's end logs them all.
        self._losses.append((self.global_step + 1, loss.detach()))
        return loss

    def compute_epoch_loss(self) -> float:
        """Return the mean training loss of the current epoch so far, or else of the last one."""
        losses = [loss for _, loss in self._losses]
        return float(torch.stack(losses).mean()) if losses else self.epoch_loss

    def on_train_epoch_end(self) -> None:
        if not self._losses:
            return
        steps = [step for step, _ in self._losses]
        losses = self.trainer.strategy.reduce(torch.stack([loss for _, loss in self._losses]))
        self._losses = []
        self.epoch_loss = float(losses.mean())
        step_count = self.trainer.estimated_stepping_batches
        interval = max(1, int(min(step_count, 1e6)) // LOGGED_STEP_COUNT)
        for step, loss in dict(zip(steps, losses.tolist(), strict=True)).items():
            if step % interval == 0:
                self._log_metrics({"train/loss_step": loss}, step)
        lr = self.trainer.optimizers[0].param_groups[0]["lr"]
        self._log_metrics({"train/loss": self.epoch_loss, "train/lr": lr}, self.global_step)
        self.log("train/loss", self.epoch_loss, prog_bar=True, logger=False)

    def _log_metrics(self, metrics: dict[str, float], step: int) -> None:
        # `self.log` would use Lightning's own step count, which lags by one.
        for logger in self.loggers:
            logger.log_metrics(metrics, step)

    def create_validation_predictor(self) -> Predictor:
        """Return a predictor that calls the model itself, whose weights are still changing."""
        return Predictor.from_model(self.model)

    def on_validation_epoch_start(self) -> None:
        self._evaluation = Evaluation(self.create_validation_predictor(), self.model.data, "val")

    def create_test_predictor(self) -> Predictor:
        """Return the model in the engine that `predict` would use for as many pixels."""
        pixel_count = 4 * self.model.data.sample_pixels * self._get_datamodule().info.sizes["test"]
        engine = create_engine(self.model, self.device, pixel_count, reuse_outputs=True)
        return Predictor.from_model(self.model, engine)

    def on_test_epoch_start(self) -> None:
        info = self._get_datamodule().info
        self._evaluation = Evaluation(
            self.create_test_predictor(), info, "test", self.get_angle_sweep_size()
        )

    def validation_step(self, batch: Batch) -> Tensor | None:
        return self._evaluation.update(batch)

    def test_step(self, batch: Batch) -> None:
        self._evaluation.update(batch)

    def on_validation_epoch_end(self) -> None:
        self.scores, _ = self._evaluation.compute()
        del self._evaluation
        name = f"val/{self.model.data.score_name}"
        self.log(name, self.scores[name], prog_bar=True, logger=False)
        if not self.trainer.sanity_checking:
            self._log_metrics(self.scores, self.global_step)

    def on_test_epoch_end(self) -> None:
        self.scores, self.details = self._evaluation.compute()
        del self._evaluation
        # Lightning would round a Python float to float32.
        self.log_dict({key: torch.tensor(x, dtype=torch.float64) for key, x in self.scores.items()})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["rotinv"] = self.model.get_metadata()
        checkpoint["epoch_loss"] = self.epoch_loss

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.epoch_loss = checkpoint.get("epoch_loss", math.nan)
