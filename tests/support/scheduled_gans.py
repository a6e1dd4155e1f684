"""GANs that use the schedule's keys, each with the same training written out by hand in plain torch."""

import collections
import copy
import math
from typing import ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning_support import loader, r1, trainer
from parity import SMALL, build
from plain_torch import LATENT, WIDTH, Pair, adam, batches, g_loss, mlp, sgd

import gan_zero

PLAYERS = ("generator", "discriminator", "encoder")
WEIGHTS = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
FIRST_SCALES = {"16-true": 2.0**10, "16-mixed": 2.0**16}


def networks():
    return Pair(encoder=mlp(WIDTH, 7, LATENT))


def optimizers(model):
    return {name: (adam if name == "generator" else sgd)(getattr(model, name).parameters()) for name in PLAYERS}


def images(count, precision="32-true", device="cpu"):
    return [real.to(WEIGHTS.get(precision)) for real, _ in batches(count, device=device)]


class Hand:
    """Gradients from `autograd.grad`, summed in at least fp32, and applied to master weights."""

    def __init__(self, precision="32-true", device="cpu"):
        self.model = build(networks, optimizers, device)[0].to(WEIGHTS.get(precision))
        self.masters = copy.deepcopy(self.model).to(torch.float64 if precision == "64-true" else torch.float32)
        self.optimizers, self.sums = optimizers(self.masters), collections.defaultdict(dict)
        self.scales = dict.fromkeys(PLAYERS, FIRST_SCALES.get(precision, 1.0))
        self.skipped, self.device = dict.fromkeys(PLAYERS, 0), device
        self.autocast = torch.autocast(device, AUTOCAST.get(precision), precision in AUTOCAST, cache_enabled=False)

    def add(self, name, players, loss):
        scale = min(self.scales[player] for player in players)
        for player in players:
            self.scales[player] = scale
            weights, masters = (list(getattr(each, player).parameters()) for each in (self.model, self.masters))
            with torch.autocast(self.device, enabled=False):
                gradients = torch.autograd.grad(loss * scale, weights, retain_graph=True, allow_unused=True)
            for master, gradient in zip(masters, gradients, strict=True):
                if gradient is not None:
                    self.sums[name][master] = self.sums[name].get(master, 0) + gradient.to(master) / scale

    def update(self, name, players):
        sums = self.sums.pop(name)
        dist.all_reduce(flat := torch.cat([total.flatten() for total in sums.values()]))
        for master, total in zip(sums, flat.split([each.numel() for each in sums]), strict=True):
            master.grad = total.view(master.shape) / dist.get_world_size()
        for player in players:
            masters = list(getattr(self.masters, player).parameters())
            if all(master.grad is None or master.grad.isfinite().all() for master in masters):
                self.optimizers[player].step()
            else:
                self.skipped[player] += 1
                self.scales[player] /= 2 if self.scales[player] > 1 else 1
            self.optimizers[player].zero_grad()
            for weight, master in zip(getattr(self.model, player).parameters(), masters, strict=True):
                weight.data.copy_(master)


class Gan:
    """Loss functions on a model. `now()` is the iteration. On `spoilt`, the last rank's critic gets an infinity."""

    shared_forward = None

    def __init__(self, model, now, spoilt=None):
        self.model, self.now, self.spoilt = model, now, spoilt

    def spoil(self, loss):
        is_spoilt = self.spoilt is not None and (self.now(), dist.get_rank()) == (
            self.spoilt,
            dist.get_world_size() - 1,
        )
        return loss * math.inf if is_spoilt else loss

    def r1(self, batch):
        return r1(self.model, batch[0])

    @classmethod
    def losses(cls, gan):
        return {phase["name"]: getattr(gan, phase["name"]) for phase in cls.schedule["phases"]}

    @classmethod
    def by_hand(cls, count, precision="32-true", spoilt=None, device="cpu"):
        hand, history = Hand(precision, device), []
        gan = cls(hand.model, lambda: len(history), spoilt)
        for index, real in enumerate(images(count, precision, device)):
            with hand.autocast:
                history.append({name: value.detach() for name, value in gan.iterate(hand, index, real).items()})
        return hand, history


class Tokenizer(Gan):
    """A shared forward with a posterior, an adaptive weight that ramps in, and sums of different lengths."""

    schedule: ClassVar = {
        "phases": [
            {"name": "discriminator", "start": 1, "accumulate": 2},
            {"name": "r1", "player": "discriminator", "every": 2, "offset": 1},
            {
                "name": "autoencoder",
                "player": ["encoder", "generator"],
                "accumulate": 3,
                "weight": 0.5,
                "terms": {"content": 2, "adversarial": {1: 0, 5: 0.5}},
            },
        ]
    }

    def shared_forward(self, real):
        posterior = torch.distributions.Normal(self.model.encoder(real), 1.0, validate_args=False)
        return real, posterior, self.model.generator(posterior.mean)

    def discriminator(self, batch):
        if self.now() != 4:
            real, posterior, fake = batch
            yield self.spoil(F.softplus(self.model.discriminator(fake * posterior.mean.mean().cos())).float().mean())
            yield F.softplus(-self.model.discriminator(real)).float().mean()

    def autoencoder(self, batch):
        real, posterior, fake = batch
        content, adversarial = F.mse_loss(fake, real).float(), g_loss(self.model, fake).float()
        last = self.model.generator[-1].weight
        pulls = [
            torch.autograd.grad(each, last, retain_graph=True)[0].float().norm() for each in (content, adversarial)
        ]
        adaptive = (pulls[0] / (pulls[1] + 1e-4)).clamp(max=3)
        return {"content": content, "adversarial": adaptive * adversarial, "kl": posterior.mean.float().square().mean()}

    def iterate(self, hand, index, real):
        batch, seen = self.shared_forward(real), {}
        if index not in (0, 4):
            for loss in (losses := list(self.discriminator(batch))):
                hand.add("d", ["discriminator"], loss / 2)
            seen["discriminator"] = sum(losses)
            if index in (2, 5, 7):
                hand.update("d", ["discriminator"])
        if index % 2:
            hand.add("r1", ["discriminator"], seen.setdefault("r1", self.r1(batch)))
            hand.update("r1", ["discriminator"])
        terms = self.autoencoder(batch)
        ramp = 0.5 * min(max(index - 1, 0) / 4, 1)
        seen["autoencoder"] = 2 * terms["content"] + ramp * terms["adversarial"] + terms["kl"]
        hand.add("a", ["encoder", "generator"], seen["autoencoder"] * (0.5 / 3))
        if index % 3 == 2:
            hand.update("a", ["encoder", "generator"])
        return seen | {f"autoencoder/{name}": term for name, term in terms.items()}


class Vocoder(Gan):
    """One forward of the critic serves its own loss, the generator's and feature matching."""

    schedule: ClassVar = {
        "simultaneous": True,
        "phases": [
            {"name": "discriminator"},
            {"name": "r1", "player": "discriminator", "probability": 0.5},
            {"name": "generator", "player": ["generator", "encoder"], "accumulate": 2, "terms": {"matching": 3}},
        ],
    }

    def shared_forward(self, real):
        critic = self.model.discriminator
        features = [critic[:2](each) for each in (real, self.model.generator(self.model.encoder(real)))]
        return real, features, [critic[2:](each).float() for each in features]

    def discriminator(self, batch):
        return self.spoil(F.softplus(-batch[2][0]).mean() + F.softplus(batch[2][1]).mean())

    def generator(self, batch):
        return {"adversarial": F.softplus(-batch[2][1]).mean(), "matching": F.mse_loss(*batch[1]).float()}

    def iterate(self, hand, index, real):
        batch, seen = self.shared_forward(real), {}
        hand.add("d", ["discriminator"], seen.setdefault("discriminator", self.discriminator(batch)))
        if any(phase.name == "r1" for phase in gan_zero.Schedule.load(self.schedule).due(index)):
            hand.add("r1", ["discriminator"], seen.setdefault("r1", self.r1(batch)))
        terms = self.generator(batch)
        seen["generator"] = terms["adversarial"] + 3 * terms["matching"]
        hand.add("g", ["generator", "encoder"], seen["generator"] / 2)
        hand.update("d", ["discriminator"])
        if "r1" in seen:
            hand.update("r1", ["discriminator"])
        if index % 2:
            hand.update("g", ["generator", "encoder"])
        return seen | {f"generator/{name}": term for name, term in terms.items()}


class Separate(Gan):
    """No shared forward, so that its phases can be split, compiled and captured."""

    schedule: ClassVar = {
        "simultaneous": True,
        "phases": [
            {"name": "discriminator", "accumulate": 2, "micro_batches": 2},
            {
                "name": "generator",
                "player": ["encoder", "generator"],
                "accumulate": 3,
                "terms": {"adversarial": {0: 0, 8: 2}},
            },
        ],
    }

    def fake(self, real):
        return self.model.generator(self.model.encoder(real))

    def discriminator(self, real):
        yield {"fake": F.softplus(self.model.discriminator(self.fake(real))).mean()}
        yield {"real": F.softplus(-self.model.discriminator(real)).mean()}

    def generator(self, real):
        return {"content": F.mse_loss(fake := self.fake(real), real), "adversarial": g_loss(self.model, fake)}

    def iterate(self, hand, index, real):
        first, second = self.discriminator(real)
        seen, terms = {"discriminator": first["fake"] + second["real"]}, self.generator(real)
        seen["generator"] = terms["content"] + index / 4 * terms["adversarial"]
        hand.add("d", ["discriminator"], seen["discriminator"] / 2)
        hand.add("g", ["encoder", "generator"], seen["generator"] / 3)
        if index % 2:
            hand.update("d", ["discriminator"])
        if index % 3 == 2:
            hand.update("g", ["encoder", "generator"])
        seen |= {f"discriminator/{name}": term for name, term in (first | second).items()}
        return seen | {f"generator/{name}": term for name, term in terms.items()}


def fp16_config(precision):
    """Start at a scale that doesn't overflow by itself, and halve it at each overflow."""
    section = {"enabled": True, "initial_scale_power": 10, "hysteresis": 1}
    return {"fp16": section} if precision == "16-true" else {}


class Own:
    """One of these GANs under `zero.run`."""

    def __init__(self, kind, stage, precision="32-true", spoilt=None, device="cpu", keys=(), **options):
        self.model, players = build(networks, optimizers, device)
        config = SMALL | fp16_config(precision)
        self.zero = gan_zero.GANZero(
            self.model, players, stage=stage, precision=precision, deepspeed_config=config, **options
        )
        self.gan, self.data = kind(self.model, lambda: self.zero.iteration, spoilt), images(9, precision, device)
        self.schedule = kind.schedule | {"phases": [phase | dict(keys) for phase in kind.schedule["phases"]]}

    def train_to(self, end):
        gan, zero, history = self.gan, self.zero, []
        losses = gan.losses(gan)
        for real in self.data[zero.iteration : end]:
            results = zero.run(self.schedule, losses, real, shared_forward=gan.shared_forward)
            history.append({name: value for name, value in results.items() if name.partition("/")[0] in losses})
        return history


class Module(gan_zero.GANZeroModule):
    """One of these GANs under Lightning. `history` has what each iteration logged under `loss/`."""

    players = PLAYERS

    def __init__(self, kind, spoilt=None):
        super().__init__(schedule=kind.schedule)
        for name, network in build(networks, optimizers)[0].named_children():
            setattr(self, name, network)
        gan, self.history = kind(self, lambda: self.global_step, spoilt), []
        vars(self).update({f"{name}_loss": function for name, function in kind.losses(gan).items()})
        if gan.shared_forward is not None:
            self.shared_forward = gan.shared_forward

    def configure_optimizers(self):
        return list(optimizers(self).values())

    def on_train_batch_start(self, batch, batch_idx):
        self.history.append({})

    def log(self, name, value, **options):
        if name.startswith("loss/"):
            self.history[-1][name.removeprefix("loss/")] = value
        super().log(name, value, **options)


def fit(module, stage, data, ckpt_path=None, **options):
    run = trainer(stage, **options)
    run.fit(module, loader(data), ckpt_path=ckpt_path)
    return run
