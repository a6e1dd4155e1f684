"""A progress bar that counts images."""

from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar
from tqdm import tqdm

SHOWN = {"loss/generator": "G", "loss/discriminator": "D", "progress/augment_p": "p"}


class ImageProgress(ProgressBar):
    """The progress bar, as a callback."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True
        self.bar = tqdm(disable=True)

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.is_enabled:
            tqdm.write(" ".join(map(str, args)))

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.total = round(module.config.kimg * 1000)
        self.bar = tqdm(
            desc="Training",
            total=self.total,
            initial=module.images_seen,
            unit="img",
            unit_scale=True,
            mininterval=1,
            disable=not self.is_enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Reading a loss waits for the GPU, so it is done only when the bar has been redrawn.
        if self.is_enabled and self.bar.update(min(module.images_seen, self.total) - self.bar.n):
            metrics = trainer.callback_metrics
            self.bar.set_postfix({short: f"{metrics[name]:.3f}" for name, short in SHOWN.items() if name in metrics})

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.bar.close()
