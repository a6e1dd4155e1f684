"""VQGAN's losses (Esser, Rombach and Ommer, 2021). The schedule weighs them, and says when each is used."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_zero import GANZeroModule

from .config import Config
from .networks import PatchDiscriminator, PerceptualDistance, Tokenizer

Shared = tuple[Tensor, Tensor, dict[str, Tensor]]  # The images, their copies, and the codebook's terms.


class VQGAN(GANZeroModule):
    """A tokenizer and its discriminator, with a loss for each."""

    players = ("tokenizer", "discriminator")

    def __init__(self, config: Config) -> None:
        super().__init__(schedule=config.schedule)
        self.schedule.check(self.players, losses=self.players)
        if "tokenizer" not in self.schedule.by_label:
            raise ValueError('The schedule needs a phase named "tokenizer".')
        self.save_hyperparameters(config.model_dump(mode="json"), logger=False)
        self.config = config
        self.tokenizer = Tokenizer(config.tokenizer)
        self.discriminator = PatchDiscriminator(config.tokenizer.channels, config.discriminator)
        self.perceptual = PerceptualDistance(config.perceptual) if config.perceptual else None

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        networks = self.tokenizer, self.discriminator
        return [torch.optim.Adam(each.parameters(), self.config.learning_rate, self.config.betas) for each in networks]

    def shared_forward(self, images: Tensor) -> Shared:
        return images, *self.tokenizer(images)  # Only the tokenizer's phase gets the graph.

    def tokenizer_loss(self, batch: Shared) -> dict[str, Tensor | None]:
        images, copies, codebook_terms = batch
        weights = self.schedule.by_label["tokenizer"].term_weights(self.global_step)
        terms = {"pixel": F.l1_loss(copies, images)}
        if self.perceptual is not None:
            terms["perceptual"] = self.perceptual(copies, images)

        adversarial = None  # While it has no weight, the discriminator needn't run.
        if weights.get("adversarial", 1) > 0:
            reconstruction = sum(weights.get(name, 1) * term for name, term in terms.items())
            adversarial = -self.discriminator(copies).mean()
            adversarial = adversarial * self.adaptive_weight(reconstruction, adversarial)
        return terms | codebook_terms | {"adversarial": adversarial}

    def adaptive_weight(self, reconstruction: Tensor, adversarial: Tensor) -> Tensor:
        """Return the factor that gives both losses a gradient of the same norm in the decoder's last layer."""
        last = self.tokenizer.decoder[-1].weight
        norms = [torch.autograd.grad(loss, last, retain_graph=True)[0].norm() for loss in (reconstruction, adversarial)]
        weight = (norms[0] / (norms[1] + 1e-4)).clamp(max=1e4)
        self.log("adaptive_weight", weight)
        return weight

    def discriminator_loss(self, batch: Shared) -> dict[str, Tensor]:
        images, copies, _ = batch
        real, fake = self.discriminator(torch.cat([images, copies])).chunk(2)
        return {"real": F.relu(1 - real).mean(), "fake": F.relu(1 + fake).mean()}
