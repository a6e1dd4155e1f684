"""Small models of diffusers and transformers, made locally."""

import diffusers
import torch
import transformers
from torch import nn

diffusers.utils.logging.disable_progress_bar()
transformers.utils.logging.disable_progress_bar()


def unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    )


def llama(width=16, layers=2):
    """Its head is tied to its embedding, and it computes its rotary buffers after loading."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=width,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def loss_of(network: nn.Module, seed: int):
    generator, device = torch.Generator().manual_seed(seed), next(network.parameters()).device
    if hasattr(network, "conv_in"):
        sample, text = torch.randn(2, 4, 8, 8, generator=generator), torch.randn(2, 3, 16, generator=generator)
        return (network(sample.to(device), 5, text.to(device)).sample - sample.to(device)).square().mean()
    tokens = torch.randint(16, (2, 6), generator=generator).to(device)
    return network(input_ids=tokens, labels=tokens).loss


def whole_parameters(network):
    return [name for name, param in network.named_parameters() if not hasattr(param, "ds_tensor")]
